"""What stock's loaders do besides building a model: finding a file's VAE, and setting `cached_patcher_init`.

With that ComfyUI gets a fresh copy, for a second GPU or for hooks under DynamicVRAM. Other packs read a model's file
from it, so it is what stock's loader would have set.
"""

from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any

import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from .checks import inside

_DIFFUSERS_VAE = "decoder.up_blocks.0.resnets.0.norm1.weight"
Reload = tuple[Any, ...]
"""A function, its arguments, and perhaps the index of the patcher in its result."""


def vae_part(tensors: dict[str, Tensor], model: Any, metadata: object) -> dict[str, Tensor]:
    """The VAE's tensors in a checkpoint. `model` is its patcher, if that has been built."""
    if model is not None:
        config = model.model.model_config
    else:
        detection = inside("comfy.model_detection")
        prefix = detection.unet_prefix_from_state_dict(tensors)
        config = detection.model_config_from_unet(tensors, prefix, metadata=metadata)
    part = comfy.utils.state_dict_prefix_replace(tensors, dict.fromkeys(config.vae_key_prefix, ""), filter_keys=True)
    return dict(config.process_vae_state_dict(part))


def vae_weight_names(tensors: Mapping[str, Tensor]) -> Collection[str]:
    """As ComfyUI will name them. No tensor is read."""
    if _DIFFUSERS_VAE not in tensors:
        return tensors
    described = ((key, value) for key, value in tensors.items() if isinstance(value, Tensor))
    shapes = {key: torch.empty(value.shape, dtype=value.dtype, device="meta") for key, value in described}
    return list(inside("comfy.diffusers_convert").convert_vae_state_dict(shapes))


def checkpoint_reloads(path: str, embeddings: list[str], options: dict[str, Any]) -> list[Reload | None]:
    """For the model, the CLIP and the VAE."""
    arguments = (path, embeddings, options, dict[str, Any]())
    if not hasattr(comfy.sd, "load_checkpoint_vae_patcher"):  # the oldest hosts
        functions = comfy.sd.load_checkpoint_guess_config_model_only, comfy.sd.load_checkpoint_guess_config_clip_only
        return [*((function, arguments) for function in functions), None]
    return [
        (comfy.sd.load_checkpoint_guess_config, (path, False, False, False, embeddings, True, options, {}), 0),
        (comfy.sd.load_checkpoint_clip_patcher, arguments),
        (comfy.sd.load_checkpoint_vae_patcher, arguments),
    ]


def vae_reload(path: str, metadata: object) -> Reload | None:
    """The oldest hosts have none."""
    return (comfy.sd.load_vae_patcher, (path, metadata, None)) if hasattr(comfy.sd, "load_vae_patcher") else None


def set_reload(part: Any, stocks: Reload | None, ours: Callable[..., Any] | None = None) -> None:
    """`ours` loads the part again where stock's function would give another: in another dtype, or without guards."""
    patcher = getattr(part, "patcher", part)
    if stocks is None or not hasattr(patcher, "cached_patcher_init"):
        return
    function, arguments, *index = stocks
    if ours is not None:

        @wraps(function)
        def function(*_: object, **flags: bool) -> Any:
            fresh = ours(**flags)
            return [fresh] if index else getattr(fresh, "patcher", fresh)

    patcher.cached_patcher_init = (function, arguments, *index)
