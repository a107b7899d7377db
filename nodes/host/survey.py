"""What is attached to a model: another pack's code, torch.compile, and patches that may skip steps or keep state."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn

from ...rocm_ninodes.workflows.kinds import STOCK_PACK
from .foreign import home_of, is_foreign, pack_of, reachable, swapped_in_class, swapped_in_torch
from .torch_insides import has_compile_mark, hooks_of, leaves_of

_GUIDANCE = [f"sampler_{name}_function" for name in ("cfg", "pre_cfg", "post_cfg", "calc_cond_batch")]
_STATEFUL = ("nodes_apg",)
"""Stock's modules whose patches carry something from step to step, as Adaptive Projected Guidance does."""
_UNRANGED = tuple(
    f"nodes_{name}"
    for name in "apg cfg easycache eps flux freelunch fresca hypernetwork hypertile latent mahiro model_advanced nag "
    "pag perpneg sag tcfg tomesd video_model".split()
)
"""Stock's modules whose patches have no range of steps."""
WITHIN_THE_MODEL = ("patches", "patches_replace", "optimized_attention_override")
COMPILED = "the model is compiled"
_MODEL_METHODS = ("forward", "forward_orig", "_forward", "apply_model", "_apply_model")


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
    compiled: bool
    """Whether torch.compile is on the model, or on any part of it."""
    out_of_reach: str | None
    """Why nothing of ours may run inside the model."""

    @property
    def opaque(self) -> str | None:
        """Why nothing of ours but an operator may."""
        return self.out_of_reach or (COMPILED if self.compiled else None)

    @property
    def may_skip(self) -> bool:
        """Step caches have no common mark, so any other pack's code may be one."""
        return self.foreign or self.stock_cache


def survey(guider: Any, sampler: Any) -> Survey:
    """Survey a guider that is sampling."""
    patcher = guider.model_patcher
    options = guider.model_options
    roots = [guider, options, guider.conds, *controls_of(guider), sampler, getattr(sampler, "__dict__", None)]
    found = list(reachable([*roots, *filter(callable, vars(guider).values()), *attached_to(patcher)]))
    guidance = [*map(options.get, _GUIDANCE), *map(options["transformer_options"].get, ("patches", "patches_replace"))]
    compiled = is_compiled(patcher, options)
    several = "the model runs on several GPUs" if patcher.get_additional_models_with_key("multigpu") else None
    foreign = any(map(is_foreign, found))
    stateful = foreign or any(home_of(value).endswith(_STATEFUL) for value in found)
    steers = any(map(is_foreign, reachable(guidance)))
    stock_cache = "easycache" in options["transformer_options"]
    return Survey(foreign, steers, _may_have_a_range(options), stateful, stock_cache, compiled, several)


def controls_of(guider: Any) -> list[Any]:
    """Its prompts' ControlNets, with those that are chained before them."""
    controls = [cond["control"] for listed in guider.conds.values() for cond in listed or () if cond.get("control")]
    for control in controls:
        controls += filter(None, [getattr(control, "previous_controlnet", None)])
    return controls


def _may_have_a_range(options: Any) -> bool:
    """A patch keeps its range to itself. Wrappers of the guider's own call do not count: they run on every step."""
    inner = options["transformer_options"]
    places = [*map(options.get, (*_GUIDANCE, "model_function_wrapper")), *map(inner.get, WITHIN_THE_MODEL)]
    around = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
    places += map(inner.get("wrappers", {}).get, around)
    patches = (patch.func if type(patch) is partial else patch for patch in filter(callable, leaves_of(places)))
    return any(pack_of(patch) == STOCK_PACK and not home_of(patch).endswith(_UNRANGED) for patch in patches)


def runs_within(patcher: Any, options: Any, trusted: Callable[[type], bool]) -> bool:
    """Whether another pack's code runs inside a model's layers, besides that of layers of `trusted` classes."""
    inner = options.get("transformer_options", {})
    places = [*map(inner.get, WITHIN_THE_MODEL), inner.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)]
    places += (value for name, value in patcher.object_patches.items() if name.startswith("diffusion_model"))
    places += _on_layers(patcher)
    kinds = {type(layer) for layer in _own_layers(patcher)}
    return (
        any(map(is_foreign, reachable(places)))
        or any(is_foreign(kind) and not trusted(kind) for kind in kinds)
        or any(swapped_in_class(kind, _MODEL_METHODS) for kind in kinds)
        or swapped_in_torch(["linear"]) is not None
    )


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
    return any(map(has_compile_mark, (*attached, *layers, *functions)))


def attached_to(patcher: Any) -> Iterator[object]:
    """The patches, wrappers and hooks that a patcher's model will run with."""
    yield from (patcher.model_options, patcher.object_patches, patcher.callbacks, patcher.wrappers)
    yield from _on_layers(patcher)


def _on_layers(patcher: Any) -> Iterator[object]:
    yield patcher.weight_wrapper_patches
    yield from ([getattr(entry, "inject", entry) for entry in listed] for listed in patcher.injections.values())
    for name, module in patcher.model.named_modules() if isinstance(patcher.model, nn.Module) else ():
        yield from hooks_of(module)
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
