"""Whether a VAE's modules are the ones whose arithmetic the engine repeats. Other packs alter VAEs."""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

import comfy.sd
from torch import Tensor, nn
from torch.nn import functional

from ...rocm_ninodes.errors import UnsupportedError
from ...rocm_ninodes.vae.layers import GROUP_EPSILON
from ...rocm_ninodes.vae.networks import NETWORKS, family_of, find_network
from . import needs
from .foreign import home_of, is_foreign, swapped_in_class, swapped_in_torch
from .torch_insides import hooks_of

_KNOWN_TORCH = (nn.Module, nn.ModuleList, nn.Sequential, nn.Identity, nn.Dropout, nn.SiLU, nn.Upsample, nn.ZeroPad2d)
_TORCH_FUNCTIONS = (
    "conv2d conv3d pad group_norm batch_norm normalize silu sigmoid softmax interpolate dropout cat".split()
)
_MODULE_FIELDS = frozenset(vars(nn.Module()))
METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


def recognise(vae: Any, direction: str) -> str:
    """The engine's network for a VAE's "decode" or "encode". Raises UnsupportedError with the reason if none fits."""
    if is_customised(vae):
        raise UnsupportedError("another pack has replaced this VAE's own methods")
    names = vae.first_stage_model.state_dict().keys()
    network = find_network(names, direction)
    scales = family_of(network).scales(names)
    if vae.latent_dim != (3 if scales.frames else 2):
        raise UnsupportedError(f"it has the layers of {family_of(network).name}, but arranges them in another way")
    if swapped := swapped_in_torch(_TORCH_FUNCTIONS) or _swapped_in_host(family_of(network).classes):
        raise UnsupportedError(swapped)
    parts, family = dict(_parts(vae, network)), family_of(network)
    for name, module in parts.items():
        _check(name or "the model", module, family.classes, NETWORKS[network].padding_mode)
    for kind in set(map(type, parts.values())):
        if swapped := swapped_in_class(kind, ("forward", "_conv_forward", *METHODS)):
            raise UnsupportedError(swapped)
    return network


def is_customised(vae: Any) -> bool:
    """Whether a VAE object does anything else than ComfyUI's own in its decode and encode methods, or may do."""
    return bool(needs.VAE.lack) or not isinstance(vae, comfy.sd.VAE) or not has_methods_of(vae, "comfy.sd")


def has_methods_of(vae: Any, module: str) -> bool:
    """Whether all of METHODS are bound to this very VAE, and were written in a module."""
    methods = [getattr(vae, name, None) for name in METHODS]
    return all(home_of(method) == module and getattr(method, "__self__", None) is vae for method in methods)


def is_h3(model: Any) -> bool:
    """Whether it is MiniMax H3's VAE, whose own tiles define its output."""
    return home_of(model) == "comfy.ldm.minimax.vae"


def h3_blocks(model: Any, latent: Tensor) -> tuple[list[nn.Module], int]:
    """The blocks of H3's decoder, and the tiles and chunks that each goes through for this latent."""
    chunks = math.ceil((latent.shape[2] + model.token_drop) / model.tokens_chunk_size) - (model.token_drop > 0)
    tiles = math.prod(len(model.split_tiles(edge * model.vae_ratio)[0]) for edge in latent.shape[3:])
    return list(model.decoder.transformer_blocks), len(latent) * max(1, chunks) * tiles


def tile_fallbacks(vae: Any) -> list[str]:
    """The methods by which ComfyUI, out of memory, turns to blended tiles."""
    names = ["decode_tiled_", "decode_tiled_3d", "encode_tiled_", "encode_tiled_3d"]
    if not is_h3(vae.first_stage_model):  # these ask the model for its tiles, and H3 gives what it always gives
        names += ["_decode_tiled_owned", "_encode_tiled_owned"]
    return [name for name in names if hasattr(vae, name)]


def fingerprint(vae: Any, network: str) -> Hashable:
    """A value that changes whenever the network's structure does."""
    # Packs swap attention for faster code that does the same, so that is tried and not refused.
    parts: list[Hashable] = [functional.scaled_dot_product_attention]
    for name, module in _parts(vae, network):
        # ComfyUI's bookkeeping is left out: it changes as models load and unload.
        settings = ((key, _setting(value)) for key, value in vars(module).items() if "comfy" not in key)
        settings = (setting for setting in settings if setting[1] is not None)
        shapes = tuple((tuple(weight.shape), weight.dtype) for weight in module.parameters(recurse=False))
        parts.append((name, type(module), *settings, shapes))
    return tuple(parts)


def _parts(vae: Any, network: str) -> Iterator[tuple[str, nn.Module]]:
    for name, module in vae.first_stage_model.named_modules():
        if name in ("", "regularization") or NETWORKS[network].select([f"{name}."]):
            yield name, module


def _swapped_in_host(modules: Iterable[str]) -> str | None:
    for module in set(modules) - {"comfy.ops"}:  # weights come through that for us too
        for name, value in vars(sys.modules.get(module, sys)).items():
            if isinstance(value, FunctionType) and "attention" not in name and is_foreign(value):
                return f"another pack has replaced {module}.{name}"
    return None


def _check(name: str, module: nn.Module, classes: Mapping[str, tuple[str, ...]], padding_mode: str) -> None:
    kind = type(module)
    if kind not in _KNOWN_TORCH and kind.__name__ not in classes.get(kind.__module__, ()):
        raise UnsupportedError(f"{name} is a {kind.__name__} from {kind.__module__}, which the engine does not compute")
    if hooks_of(module):
        raise UnsupportedError(f"{name} has a hook")
    for attribute in vars(module).keys() - _MODULE_FIELDS:
        own = getattr(kind, attribute, None)
        current = getattr(module, attribute) if callable(own) else None
        if callable(own) and getattr(current, "__func__", None) is not own:  # a pack may put the original back
            raise UnsupportedError(f"{name}.{attribute} has been replaced")
    if getattr(module, "padding_mode", padding_mode) != padding_mode:
        raise UnsupportedError(f"{name} has {module.padding_mode} padding")
    if isinstance(module, nn.GroupNorm) and module.eps != GROUP_EPSILON:
        raise UnsupportedError(f"{name} has epsilon {module.eps}")
    if getattr(module, "sample", None) is True:
        raise UnsupportedError("it draws a random latent")


def _setting(value: object) -> Hashable:
    """A number, a text, a sequence of them or a function's name; None for anything else."""
    if isinstance(value, FunctionType):
        return value.__module__, value.__qualname__
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    return items if items and all(isinstance(item, int | float | str) for item in items) else None
