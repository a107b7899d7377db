"""Torch's private names, for the rest of the nodes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from .checks import inside


def without_modes() -> AbstractContextManager[object]:
    """Within this block no `TorchFunctionMode` is asked. Under one, each attribute of a tensor is a Python call."""
    return torch._C.DisableTorchFunction()


def leaves_of(value: object) -> list[Any]:
    """What its lists, tuples and dicts hold, at any depth."""
    leaves: list[Any] = inside("torch.utils._pytree").tree_leaves(value)
    return leaves


def with_tensors_cloned(value: object) -> Any:
    """The same containers around clones of the tensors."""
    return inside("torch.utils._pytree").tree_map_only(torch.Tensor, torch.clone, value)


def hooks_of(layer: nn.Module) -> list[Callable[..., Any]]:
    """What runs before and after a layer's own code."""
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def interceptors() -> list[Callable[..., Any]]:
    """What runs for every layer or every torch function at the moment."""
    hooks = nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
    modes = torch.overrides._get_current_function_mode_stack()
    return [*hooks.values(), *(type(mode).__torch_function__ for mode in modes)]


def before_loading(layer: nn.Module, hook: Callable[..., None]) -> Any:
    """Call `hook` with the layer, the tensors and their prefix whenever a state dict is loaded. Returns its handle."""
    return layer._register_load_state_dict_pre_hook(hook, with_module=True)


def has_compile_mark(value: object) -> bool:
    """Whether torch.compile has made a layer or a function. `torch.compiler.disable` leaves one of its marks too."""
    value = value.__func__ if isinstance(value, MethodType | classmethod | staticmethod) else value
    if isinstance(value, nn.Module):
        return "_orig_mod" in value._modules or value._compiled_call_impl is not None
    marks = vars(value) if isinstance(value, FunctionType) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")
