"""Whether a run can be redone. A patch that we do not know may have kept something of a failed attempt."""

import dis
from contextlib import suppress
from types import FunctionType
from typing import Any

from ..foreign import attached_to, home_of, is_foreign, reachable


def has_unknown_patch(guider: Any, sampler: Any) -> bool:
    """Whether any code but ComfyUI's and ours is attached to the model, the prompts, the guider or the sampler."""
    controls = [cond.get("control") for listed in guider.conds.values() for cond in listed or ()]
    for control in controls:
        controls += filter(None, [getattr(control, "previous_controlnet", None)])
    roots = [guider, guider.model_options, guider.conds, *controls, sampler, getattr(sampler, "__dict__", None)]
    roots += [*filter(callable, vars(guider).values()), *attached_to(guider.model_patcher)]
    return any(_is_unknown(value) for value in reachable(roots))


def closure_of(function: FunctionType) -> dict[str, object]:
    """The variables of enclosing functions that it uses, without any that has no value yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _is_unknown(value: object) -> bool:
    if type(value) is FunctionType and "comfy_extras" in home_of(value):
        return _writes_to_its_closure(value)
    return is_foreign(value)


def _writes_to_its_closure(function: FunctionType) -> bool:
    """As stock's Adaptive Projected Guidance does, with its running average."""
    code = function.__code__
    return any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in dis.get_instructions(code))
