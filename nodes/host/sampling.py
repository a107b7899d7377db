"""ComfyUI's own preparation of a sampling run, and the layers of WAN whose work can be spared."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .checks import inside
from .foreign import is_foreign, swapped_in_class, swapped_in_torch
from .torch_insides import hooks_of

ATTENTION_OVERRIDE = "optimized_attention_override"
HOOKED = "hooks can change the weights between steps"


def estimated_memory(patcher: Any, shape: Sequence[int], conds: Any) -> tuple[float, float]:
    """The bytes that ComfyUI reserves for sampling a latent: with the conditions batched, and one at a time."""
    estimate: tuple[float, float] = inside("comfy.sampler_helpers").estimate_memory(patcher, shape, conds)
    return estimate


def other_models(patcher: Any, conds: Any) -> tuple[list[Any], float]:
    """The patchers that a run loads beside this one, such as ControlNets, and the bytes that they need to work."""
    models, memory = inside("comfy.sampler_helpers").get_additional_models(conds, patcher.model_dtype())
    return [*models, *patcher.get_nested_additional_models()], memory


def clean_up(guider: Any) -> None:
    """Do what a guider does at the end of a run, which a failed attempt has not reached."""
    inside("comfy.sampler_helpers").cleanup_models(guider.conds, getattr(guider, "loaded_models", []))


def chooses_its_attention(denoiser: object) -> bool:
    """On newer hosts a checkpoint may. An override would bypass that choice."""
    layers = denoiser.modules() if isinstance(denoiser, nn.Module) else ()
    return any(getattr(getattr(layer, "comfy_attention", None), "function", None) for layer in layers)


def is_wan(denoiser: object) -> bool:
    """Whether it is built on WAN's code. This holds even where that code has changed."""
    return any(kind.__module__ == "comfy.ldm.wan.model" for kind in type(denoiser).__mro__)


def first_self_attention(denoiser: Any) -> nn.Module | None:
    """WAN's, unless it is of another kind than the plain one."""
    layer = denoiser.blocks[0].self_attn
    return layer if type(layer) is inside("comfy.ldm.wan.model").WanSelfAttention else None


def prompt_layers(denoiser: nn.Module) -> list[nn.Module]:
    """WAN's layers that see only the prompt."""
    wan = inside("comfy.ldm.wan.model")
    embedding = getattr(denoiser, "text_embedding", None)
    layers: list[nn.Module] = [embedding] if type(embedding) is nn.Sequential else []
    for module in denoiser.modules():
        if type(module) in (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention):
            layers += [layer for name, layer in module.named_children() if name in ("k", "v", "k_img", "v_img")]
    return layers


def changes_prompt_work(guider: Any) -> str | None:
    """Why the same prompt might not give the same projections at every step."""
    patcher = guider.model_patcher
    options = guider.model_options
    hooked = any(cond.get("hooks") for conds in guider.conds.values() for cond in conds)
    if hooked or patcher.forced_hooks or patcher.weight_wrapper_patches or patcher.injections:
        return HOOKED
    wrapped = "model_function_wrapper" in options or options["transformer_options"].get("patches_replace")
    if wrapped or any(key.startswith("diffusion_model") for key in patcher.object_patches):
        return "another node has replaced a part of the model"
    for name, module in patcher.model.diffusion_model.named_modules(prefix="diffusion_model"):
        # What the previous run's clone has patched is undone when this one loads.
        own = None if f"{name}.forward" in patcher.object_patches_backup else vars(module).get("forward")
        replaced = own is not None and getattr(own, "__func__", None) is not type(module).forward
        if replaced or swapped_in_class(type(module), ["forward"]) or hooks_of(module):
            return "another pack has patched the model's layers"
    if any(is_foreign(getattr(patcher.model, name)) for name in ("apply_model", "_apply_model")):
        return "another pack has wrapped the model"
    return swapped_in_torch(["linear"])
