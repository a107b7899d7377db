"""Telling code that another pack has put in place of torch's or ComfyUI's."""

import sys
from collections.abc import Iterable
from itertools import product
from types import BuiltinFunctionType, FunctionType

import torch
from torch.nn import functional
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode_stack

_OWN = frozenset({"torch", "comfy", "comfy_kitchen", "einops", *sys.stdlib_module_names})


def home_of(function: object) -> str:
    """The module in which a function was written, whatever `functools.wraps` says. "" for any other object."""
    function = getattr(function, "__func__", function)
    if isinstance(function, BuiltinFunctionType):
        return function.__module__ or ""
    return str(function.__globals__.get("__name__", "")) if isinstance(function, FunctionType) else ""


def is_foreign(function: object) -> bool:
    """Whether something callable is neither torch's nor ComfyUI's."""
    return home_of(function).partition(".")[0] not in _OWN


def swapped_in_torch(names: Iterable[str], *, alone: bool = False) -> str | None:
    """What another pack has done, for now, to one of these torch functions or, unless `alone`, to every layer."""
    for name in names:
        for owner in (functional, torch):
            if hasattr(owner, name) and is_foreign(getattr(owner, name)):
                return f"another pack has replaced {owner.__name__}.{name}"
    if alone:
        return None
    hooks = [*modules._global_forward_hooks.values(), *modules._global_forward_pre_hooks.values()]
    modes = [type(mode).__torch_function__ for mode in _get_current_function_mode_stack()]
    return "another pack intercepts every layer" if any(map(is_foreign, (*hooks, *modes))) else None


def swapped_in_class(kind: type, names: Iterable[str]) -> str | None:
    """Which of these methods another pack has replaced in a class of torch or ComfyUI that `kind` builds on."""
    for base, name in product(kind.__mro__, names):
        if base.__module__.partition(".")[0] in _OWN and name in vars(base) and is_foreign(vars(base)[name]):
            return f"another pack has replaced {base.__name__}.{name}"
    return None
