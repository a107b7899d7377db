"""What stock's node goes through and its twin does not. Where another pack has changed any of it, stock's way runs."""

from typing import Any

import nodes as stock

from ...rocm_ninodes.workflows.twins import SAMPLERS
from . import needs
from .checks import Service
from .foreign import is_foreign, replaced

_READING = ("comfy.utils:load_torch_file", "safetensors:safe_open")
_BUILDING_A_VAE = ("comfy.sd:VAE", "comfy.sd:VAE.__init__", "comfy.sd:VAE.throw_exception_if_invalid")
"""We build it from other arguments, and perhaps twice."""
_TEXT_ENCODER = (*_READING, "comfy.sd:load_clip", "comfy.sd:load_text_encoder_state_dicts")
_CHECKPOINT = ("comfy.sd:load_checkpoint_guess_config", "comfy.sd:load_state_dict_guess_config")
_DENOISER = ("comfy.sd:load_diffusion_model", "comfy.sd:load_diffusion_model_state_dict")
_BUILDING_A_MODEL = (*_CHECKPOINT, *_DENOISER)
BYPASSED = {
    "CheckpointLoaderSimple": (*_READING, *_BUILDING_A_VAE, *_CHECKPOINT),
    "UNETLoader": (*_READING, *_DENOISER),
    "CLIPLoader": _TEXT_ENCODER,
    "DualCLIPLoader": _TEXT_ENCODER,
    "VAELoader": (*_READING, *_BUILDING_A_VAE),
}
"""By stock id, besides the node itself. A function that we call with lazy tensors counts too.

The samplers call stock's node. For the inside of a VAE, see `vae_structure.py`.
"""


def change_to(name: str) -> str | None:
    """What another pack or a later ComfyUI has changed of the way that stock's node `name` takes."""
    return _service_of(name).lack or _change_to_node(name) or replaced(BYPASSED.get(name, ()))


def may_be_shared(name: str) -> str | None:
    """Why the model from stock's loader `name` may not be a new one. A pack that builds it may also keep it."""
    return _change_to_node(name) or replaced(_BUILDING_A_MODEL)


def _service_of(name: str) -> Service:
    if name in BYPASSED:
        return needs.LOADERS
    if name in SAMPLERS:
        return needs.SAMPLING
    return needs.VAE if name.startswith("VAE") else needs.UPSCALING


def _change_to_node(name: str) -> str | None:
    node = stock.NODE_CLASS_MAPPINGS[name]
    is_changed = any(map(is_foreign, (node, getattr(node, node.FUNCTION), getattr(node, "execute", None))))
    return f"another pack has changed stock's {name} node" if is_changed else None


def changed_tiling(direction: str) -> str | None:
    """The same for the tiles of a VAE's "decode" or "encode"."""
    methods = (f"comfy.sd:VAE.{direction}_tiled_{suffix}" for suffix in ("", "3d"))
    return replaced([*methods, "comfy.utils:tiled_scale", "comfy.utils:tiled_scale_multidim"])


def call_stock(name: str, /, **inputs: Any) -> tuple[Any, ...]:
    """The outputs of the node that is registered under a stock id, with whatever another pack has done to it."""
    node = stock.NODE_CLASS_MAPPINGS[name]
    result = getattr(node(), node.FUNCTION)(**inputs)
    return tuple(result["result"] if isinstance(result, dict) else getattr(result, "args", result))
