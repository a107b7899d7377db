"""A private copy of a host's modules in which attention calls reach us. A VAE passes no options that could do that."""

import copy
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ..foreign import is_foreign

_NAME = "optimized_attention"
Attend = Callable[..., Tensor]


def attending_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose own methods call ComfyUI's general attention."""
    callers = {kind for kind in set(map(type, model.modules())) if _methods(kind)}
    return [each for each in model.modules() if type(each) in callers]


def rewired(model: nn.Module, wrap: Callable[[Attend], Attend]) -> nn.Module:
    """`model` with ComfyUI's code and weights, in which that attention is `wrap(attention)`.

    Only the attending modules and those that hold them are copies. The layers are the model's own, so that ComfyUI
    loads, casts and patches them as ever.
    """
    targets, kinds = set(attending_modules(model)), dict[type, type]()

    def visit(module: Any) -> Any:
        children = {name: visit(child) for name, child in module._modules.items() if child is not None}
        if module not in targets and all(module._modules[name] is child for name, child in children.items()):
            return module
        other = copy.copy(module)
        other._modules = {**module._modules, **children}
        if module in targets:
            if (kind := type(module)) not in kinds:
                kinds[kind] = type(
                    kind.__name__, (kind,), {name: _with(each, wrap) for name, each in _methods(kind).items()}
                )
            other.__class__ = kinds[kind]
        return other

    result: nn.Module = visit(model)
    return result


def _methods(kind: type) -> dict[str, FunctionType]:
    found = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {
        name: each
        for name, each in found.items()
        if isinstance(each, FunctionType) and name != "__init__" and _NAME in each.__code__.co_names
        if callable(each.__globals__.get(_NAME)) and not is_foreign(each) and not is_foreign(each.__globals__[_NAME])
    }


def _with(method: FunctionType, wrap: Callable[[Attend], Attend]) -> FunctionType:
    scope = {**method.__globals__, _NAME: wrap(method.__globals__[_NAME])}
    other = FunctionType(method.__code__, scope, method.__name__, method.__defaults__, method.__closure__)
    other.__kwdefaults__ = method.__kwdefaults__
    return other
