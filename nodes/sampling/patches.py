"""Whether a run can be redone. A patch that we do not know may have kept something of a failed attempt."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ..foreign import home_of

_OURS = __name__.removesuffix("nodes.sampling.patches")
_KNOWN = frozenset({"comfy", "comfy_api", "comfy_kitchen", "torch", "numpy", *sys.stdlib_module_names})


def has_unknown_patch(guider: Any, sampler: Any) -> bool:
    """Whether any code but ComfyUI's and ours is attached to the model, the prompts, the guider or the sampler."""
    seen: set[int] = set()
    attached = list(_attached(guider, sampler))  # held, so that no id is used twice
    waiting = list(attached)
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            if _is_unknown(value):
                return True
            waiting += _parts(value)
    return False


def _attached(guider: Any, sampler: Any) -> Iterator[object]:
    patcher = guider.model_patcher
    yield from (guider, guider.model_options, guider.conds, sampler, getattr(sampler, "__dict__", None))
    yield from (patcher.object_patches, patcher.callbacks, patcher.wrappers, patcher.weight_wrapper_patches)
    yield from ([getattr(each, "inject", each) for each in listed] for listed in patcher.injections.values())
    yield from filter(callable, vars(guider).values())
    for name, module in patcher.model.named_modules() if isinstance(patcher.model, nn.Module) else ():
        yield from (module._forward_hooks, module._forward_pre_hooks)
        for method in ("forward", "forward_orig", "_forward", "apply_model", "_apply_model"):
            # What the previous run's clone has patched is undone when this one loads.
            if f"{name}.{method}".lstrip(".") not in patcher.object_patches_backup:
                yield vars(module).get(method)


def _parts(value: object) -> list[object]:
    """What a container holds, or the code that a piece of ComfyUI's own calls on."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, FunctionType):
        return [each for each in closure_of(value).values() if callable(each) and not isinstance(each, nn.Module)]
    return [inspect.getattr_static(value, "previous_controlnet", None)]


def closure_of(function: FunctionType) -> dict[str, object]:
    """The variables of enclosing functions that it uses, without any that has no value yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _is_unknown(value: object) -> bool:
    home = home_of(value) if isinstance(value, FunctionType) else str(type(value).__module__)
    if "comfy_extras" in home:  # ComfyUI imports its extra nodes under their full paths
        return isinstance(value, FunctionType) and _writes_to_its_closure(value)
    return not home.startswith(_OURS) and home.partition(".")[0] not in _KNOWN


def _writes_to_its_closure(function: FunctionType) -> bool:
    """As stock's Adaptive Projected Guidance does, with its running average."""
    code = function.__code__
    return any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in dis.get_instructions(code))
