"""`cached_patcher_init`: how ComfyUI gets a fresh copy, for a second GPU or for hooks under DynamicVRAM.

Other packs read a model's file from it, so it is what stock's loader would have set.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import comfy.sd

Reload = tuple[Any, ...]
"""A function, its arguments, and perhaps the index of the patcher in its result."""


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
