"""Whether code is another pack's, whether it is compiled, and whether it may skip steps or keep state."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves

from ..rocm_ninodes.workflows.kinds import OTHER_PACK, OUR_PACK, STOCK_PACK

_OURS = __name__.removesuffix("nodes.foreign")
_HOST = {"nodes", "folder_paths", "latent_preview", "comfy", "comfy_api", "comfy_execution", "comfy_kitchen"}
_LIBRARIES = {"torch", "einops", "numpy", "safetensors", "spandrel", *sys.stdlib_module_names}
_GUIDANCE = [f"sampler_{name}_function" for name in ("cfg", "pre_cfg", "post_cfg", "calc_cond_batch")]
_STATEFUL = ("nodes_apg",)
"""Stock's modules whose patches carry something from step to step, as Adaptive Projected Guidance does."""
_UNRANGED = tuple(
    f"nodes_{name}"
    for name in "apg cfg easycache eps flux freelunch fresca hypernetwork hypertile latent mahiro model_advanced nag "
    "pag perpneg sag tcfg tomesd video_model".split()
)
"""Stock's modules whose patches have no range of steps."""
_AROUND_THE_MODEL = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
_WITHIN_THE_MODEL = ("patches", "patches_replace", "optimized_attention_override")
COMPILED = "the model is compiled"
_MODEL_METHODS = ("forward", "forward_orig", "_forward", "apply_model", "_apply_model")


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
    if home.startswith(_OURS):
        return OUR_PACK
    return STOCK_PACK if is_extra or home.partition(".")[0] in _HOST | _LIBRARIES else OTHER_PACK


def is_foreign(value: object) -> bool:
    """Whether it is another pack's."""
    return pack_of(value) == OTHER_PACK


@dataclass(frozen=True)
class Survey:
    """What is attached to one sampling run."""

    foreign: bool
    """Another pack's code: on the model, the prompts, the guider or the sampler."""
    steers: bool
    """Such code, in a place where it may change the guidance from some step on."""
    ranged: bool
    """A patch of stock's that is not known to act alike on every step."""
    stateful: bool
    """Any that may have kept something of a failed attempt."""
    stock_cache: bool
    """ComfyUI's EasyCache or LazyCache."""
    opaque: str | None
    """Why nothing of ours may run inside the model."""

    @property
    def may_skip(self) -> bool:
        """Step caches have no common mark, so any other pack's code may be one."""
        return self.foreign or self.stock_cache


def survey(guider: Any, sampler: Any) -> Survey:
    """For a guider that is sampling."""
    patcher, options = guider.model_patcher, guider.model_options
    controls = [cond.get("control") for listed in guider.conds.values() for cond in listed or ()]
    for control in controls:
        controls += filter(None, [getattr(control, "previous_controlnet", None)])
    roots = [guider, options, guider.conds, *controls, sampler, getattr(sampler, "__dict__", None)]
    found = list(reachable([*roots, *filter(callable, vars(guider).values()), *attached_to(patcher)]))
    guidance = [*map(options.get, _GUIDANCE), *map(options["transformer_options"].get, ("patches", "patches_replace"))]
    opaque = COMPILED if is_compiled(patcher, options) else None
    if patcher.get_additional_models_with_key("multigpu"):
        opaque = opaque or "the model runs on several GPUs"
    foreign = any(map(is_foreign, found))
    stateful = foreign or any(home_of(value).endswith(_STATEFUL) for value in found)
    steers = any(map(is_foreign, reachable(guidance)))
    return Survey(
        foreign, steers, _may_have_a_range(options), stateful, "easycache" in options["transformer_options"], opaque
    )


def _may_have_a_range(options: Any) -> bool:
    """A patch keeps its range to itself. Wrappers of the guider's own call do not count: they run on every step."""
    inner = options["transformer_options"]
    places = [*map(options.get, (*_GUIDANCE, "model_function_wrapper")), *map(inner.get, _WITHIN_THE_MODEL)]
    places += map(inner.get("wrappers", {}).get, _AROUND_THE_MODEL)
    patches = (patch.func if type(patch) is partial else patch for patch in filter(callable, tree_leaves(places)))
    return any(pack_of(patch) == STOCK_PACK and not home_of(patch).endswith(_UNRANGED) for patch in patches)


def runs_within(patcher: Any, options: Any, trusted: Callable[[type], bool]) -> bool:
    """Whether another pack's code runs inside a model's layers, besides that of layers of `trusted` classes."""
    inner = options.get("transformer_options", {})
    places = [*map(inner.get, _WITHIN_THE_MODEL), inner.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)]
    places += (value for name, value in patcher.object_patches.items() if name.startswith("diffusion_model"))
    places += _on_layers(patcher)
    kinds = {type(layer) for layer in _own_layers(patcher)}
    return (
        any(map(is_foreign, reachable(places)))
        or any(is_foreign(kind) and not trusted(kind) for kind in kinds)
        or any(swapped_in_class(kind, _MODEL_METHODS) for kind in kinds)
        or swapped_in_torch(["linear"]) is not None
    )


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
    hooks = [*modules._global_forward_hooks.values(), *modules._global_forward_pre_hooks.values()]
    modes = [type(mode).__torch_function__ for mode in _get_current_function_mode_stack()]
    return "another pack intercepts every layer" if not alone and any(map(is_foreign, (*hooks, *modes))) else None


def swapped_in_class(kind: type, names: Iterable[str]) -> str | None:
    """Which of these methods another pack has replaced in a class of torch or ComfyUI that `kind` builds on."""
    for base, name in product(kind.__mro__, names):
        if not is_foreign(base) and name in vars(base) and is_foreign(vars(base)[name]):
            return f"another pack has replaced {base.__name__}.{name}"
    return None


def is_compiled(patcher: Any, *others: object) -> bool:
    """Whether torch.compile has been put on a patcher's model, on a part of it, or on anything attached to it."""
    if "torch_compile_kwargs" in patcher.model_options:
        return True
    return _any_compiled(list(reachable([*attached_to(patcher), *others])), _own_layers(patcher))


def has_compiled_parts(network: nn.Module) -> bool:
    """The same for a network that has no patcher."""
    return _any_compiled([network, *(vars(layer).get("forward") for layer in network.modules())])


def _any_compiled(attached: list[object], own: Iterable[nn.Module] = ()) -> bool:
    layers = {*own, *(layer for value in attached if isinstance(value, nn.Module) for layer in value.modules())}
    kinds = set(map(type, layers))
    scopes = [*kinds, *{sys.modules.get(kind.__module__, sys) for kind in kinds}]
    # Dynamo leaves its own graphs in a module's globals, under names that start with two underscores.
    functions = [value for scope in scopes for name, value in list(vars(scope).items()) if not name.startswith("__")]
    return any(map(_is_compiled, (*attached, *layers, *functions)))


def _is_compiled(value: object) -> bool:
    """By the marks that torch leaves. `torch.compiler.disable` leaves one of them too."""
    value = value.__func__ if isinstance(value, MethodType | classmethod | staticmethod) else value
    if isinstance(value, nn.Module):
        return "_orig_mod" in value._modules or value._compiled_call_impl is not None
    marks = vars(value) if isinstance(value, FunctionType) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def attached_to(patcher: Any) -> Iterator[object]:
    """The patches, wrappers and hooks that a patcher's model will run with."""
    yield from (patcher.model_options, patcher.object_patches, patcher.callbacks, patcher.wrappers)
    yield from _on_layers(patcher)


def _on_layers(patcher: Any) -> Iterator[object]:
    yield patcher.weight_wrapper_patches
    yield from ([getattr(entry, "inject", entry) for entry in listed] for listed in patcher.injections.values())
    for name, module in patcher.model.named_modules() if isinstance(patcher.model, nn.Module) else ():
        yield from (module._forward_hooks, module._forward_pre_hooks)
        for method in _MODEL_METHODS:
            if method in vars(module) and f"{name}.{method}".lstrip(".") not in patcher.object_patches_backup:
                yield vars(module)[method]


def _own_layers(patcher: Any) -> Iterator[nn.Module]:
    """What the previous run's clone has patched in is undone when this one loads, so it does not count."""
    waiting = [("", patcher.model)]
    for name, module in waiting:
        if isinstance(module := patcher.object_patches_backup.get(name, module), nn.Module):
            yield module
            waiting += ((f"{name}.{key}".lstrip("."), child) for key, child in module._modules.items())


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
