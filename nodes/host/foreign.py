"""Whether code is another pack's, and what another pack has replaced."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import product
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import functional

from ...rocm_ninodes.workflows.kinds import OTHER_PACK, OUR_PACK, STOCK_PACK
from .torch_insides import interceptors

_OURS = __name__.removesuffix("nodes.host.foreign")
_HOST = {"nodes", "folder_paths", "latent_preview", "comfy", "comfy_api", "comfy_execution", "comfy_kitchen"}
_LIBRARIES = {"torch", "einops", "numpy", "safetensors", "spandrel", *sys.stdlib_module_names}


def home_of(value: object) -> str:
    """The module in which a function or a class was written, whatever `functools.wraps` says. Or else its class's."""
    value = value.__func__ if isinstance(value, MethodType | classmethod | staticmethod) else value
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__", ""))
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ or "builtins"
    return str((value if isinstance(value, type) else type(value)).__module__)


def pack_of(value: object) -> str:
    """Where it was written. The libraries that ComfyUI uses count as stock."""
    home = home_of(value.func if type(value) is partial else value)
    is_extra = "comfy_extras" in home or "comfy_api_nodes" in home  # ComfyUI imports those under their full paths
    if is_ours(home):
        return OUR_PACK
    return STOCK_PACK if is_extra or home.partition(".")[0] in _HOST | _LIBRARIES else OTHER_PACK


def is_ours(module: str) -> bool:
    """Whether a module of this name belongs to this pack."""
    return module.startswith(_OURS)


def is_foreign(value: object) -> bool:
    """Whether it is another pack's."""
    return pack_of(value) == OTHER_PACK


def replaced(paths: Iterable[str]) -> str | None:
    """Which of these, each written as "module:attribute.attribute", another pack has replaced. A host may lack some."""
    for path in paths:
        module, _, attributes = path.partition(":")
        with suppress(KeyError, AttributeError):
            if is_foreign(reduce(getattr, attributes.split("."), sys.modules[module])):
                return f"another pack has replaced {module}.{attributes}"
    return None


def swapped_in_torch(names: Iterable[str], *, alone: bool = False) -> str | None:
    """What another pack has done, for now, to one of these torch functions or, unless `alone`, to every layer."""
    if reason := replaced(f"{owner.__name__}:{name}" for name, owner in product(names, (functional, torch))):
        return reason
    return "another pack intercepts every layer" if not alone and any(map(is_foreign, interceptors())) else None


def swapped_in_class(kind: type, names: Iterable[str]) -> str | None:
    """Which of these methods another pack has replaced in a class of torch or ComfyUI that `kind` builds on."""
    for base, name in product(kind.__mro__, names):
        if not is_foreign(base) and name in vars(base) and is_foreign(vars(base)[name]):
            return f"another pack has replaced {base.__name__}.{name}"
    return None


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Each once: these, what their containers hold, and the code that they are bound to or close over."""
    waiting, seen = list(roots), set()
    for value in waiting:  # the list holds them all, so that no id is used twice
        if id(value) not in seen:
            seen.add(id(value))
            waiting += _parts(value)
            yield value


def _parts(value: Any) -> Iterator[object]:
    if issubclass(type(value), dict | list | tuple | set):
        yield from value.values() if isinstance(value, dict) else value
    elif type(value) is partial:
        yield from (value.func, value.args, value.keywords)
    elif type(value) is MethodType:
        yield value.__func__
    elif type(value) is FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                if callable(cell.cell_contents):
                    yield cell.cell_contents
