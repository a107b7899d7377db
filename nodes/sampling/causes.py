"""Why a sampling run has failed. It is asked only after the failure, so it refuses nothing that stock can run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import comfy.model_sampling
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ...rocm_ninodes.errors import RAW_ERRORS
from ...rocm_ninodes.latents import is_finite

_ENCODERS = {
    768: "CLIP-L, for SD1.5",
    1280: "CLIP-G, for the SDXL refiner",
    2048: "CLIP-L with CLIP-G, for SDXL",
    2304: "Gemma 2 2B, for Lumina 2",
    2560: "Qwen3 4B, for Z-Image",
    3584: "Qwen2.5-VL 7B, for Qwen-Image or Hunyuan Video 1.5",
    4096: "T5-XXL, for Flux.1 or SD3, or umt5-XXL, for WAN",
    7680: "Qwen3 4B, for Flux.2 klein 4B, or Gemma 3 12B, for LTX-2",
    12288: "Qwen3 8B, for Flux.2 klein 9B",
    15360: "Mistral 3 Small, for Flux.2 dev",
}
"""By the width of the prompts that each makes."""
_TEXT_KEYS = ("cross_attn", "pooled_output")
_SCHEDULER = "Check the scheduler, its shift, and any node that changes the sigmas."


@dataclass(frozen=True)
class Inputs:
    """What a run was given, besides its latent, which is checked before it starts."""

    guider: Any
    conds: Mapping[str, Sequence[Mapping[str, Any]]]
    sigmas: Tensor
    noise: Tensor
    mask: Tensor | None


def certain_fault(given: Inputs) -> str | None:
    """An input that gives NaN in any precision."""
    sigmas = given.sigmas.tolist()
    if not all(map(math.isfinite, sigmas)):
        return f"The sigmas hold NaN or infinity. {_SCHEDULER}"
    if early := [step for step, sigma in enumerate(sigmas[:-1]) if sigma <= 0]:
        return (
            f"Sigma {early[0] + 1} of {len(sigmas)} is {sigmas[early[0]]:g}, and only the last may be 0. {_SCHEDULER}"
        )
    if sigmas[-1] >= 1 and _is_flow(given):
        return (
            f"The sigmas end at {sigmas[-1]:g}, which for this model is pure noise with no picture to hand on. "
            "Split the sigmas, or end this sampler, at step 1 or later."
        )
    for what, tensor in (("noise", given.noise), ("latent's mask", given.mask)):
        if tensor is not None and not is_finite(tensor):
            return f"The {what} holds NaN or infinity. Check the node that made it."
    unguided = getattr(given.guider, "cfg", None) == 1  # the negative prompt is then rarely used
    return _in_prompts({name: cond for name, cond in given.conds.items() if not (unguided and name == "negative")})


def likely_fault(given: Inputs) -> str | None:
    """An input that only some samplers or guiders fail on."""
    return _in_sigmas(given) or _in_prompts(given.conds)


def cause_of(error: Exception, given: Inputs, again: Callable[[], object] | None) -> str | None:
    """A sentence for a raw error from the model or the sampler, if its cause is found.

    `again` repeats a run that has failed within its first step.
    """
    numerical = isinstance(error, torch.linalg.LinAlgError | ArithmeticError | ValueError)  # type: ignore[attr-defined]
    if numerical and (fault := certain_fault(given) or _in_sigmas(given)):
        return f"The sampler failed. {fault}"
    model = given.guider.model_patcher.model
    if again and (refused := _refused_input(again)):
        layer, found, expected = refused
        if name := next((name for name, width in _widths(given.conds, _TEXT_KEYS) if width == found), None):
            if any(layer is module for module in model.modules()):
                return _wrong_encoder(name, found, expected)
            if any(cond.get("control") is not None for listed in given.conds.values() for cond in listed):
                return (
                    f"The ControlNet expects prompts of {_width(expected)}, but the {name} prompt has {_width(found)}. "
                    "Use a ControlNet that was made for this model."
                )
    declared = _declared_widths(model)
    for name, found in _widths(given.conds, ["cross_attn"]):
        if declared and found not in declared:
            return _wrong_encoder(name, found, declared[0])
    return None


def _declared_widths(model: Any) -> list[int]:
    """Those that a model takes, the usual one first, if it may fail on a prompt before any layer is given it."""
    denoiser = getattr(model, "diffusion_model", None)
    if hasattr(denoiser, "audio_cross_attention_dim") and hasattr(denoiser, "caption_channels"):  # LTX-2
        own: Any = denoiser
        both, captions = own.cross_attention_dim + own.audio_cross_attention_dim, own.caption_channels
        usual = both if getattr(own, "caption_proj_before_connector", False) else 2 * captions
        return [usual, both, 2 * captions, captions]
    settings = getattr(getattr(model, "model_config", None), "unet_config", {})
    return [settings[key] for key in ("context_dim", "context_in_dim") if isinstance(settings.get(key), int)]


def _in_sigmas(given: Inputs) -> str | None:
    sigmas = given.sigmas.tolist()
    for step, (sigma, after) in enumerate(pairwise(sigmas), 1):
        if not sigma > after >= 0:
            return f"At step {step} the sigmas go from {sigma:g} to {after:g}, and must fall toward 0. {_SCHEDULER}"
    if _is_flow(given) and sigmas[0] > 1.001:
        return f"The sigmas start at {sigmas[0]:g}, and this model's start at 1. Use a scheduler that takes the model."
    return None


def _is_flow(given: Inputs) -> bool:
    return isinstance(given.guider.model_patcher.get_model_object("model_sampling"), comfy.model_sampling.CONST)


def _in_prompts(conds: Mapping[str, Sequence[Mapping[str, Any]]]) -> str | None:
    for name, listed in conds.items():
        for cond in listed:
            for key, value in cond.items():
                if not _holds_nan(value):
                    continue
                if key in _TEXT_KEYS:
                    return (
                        f"The {name} prompt holds NaN or infinity, as it came from the text encoder. Check the "
                        "encoder's file and any LoRA on it, or start ComfyUI with --fp32-text-enc."
                    )
                return f"The {name} conditioning holds NaN or infinity in its {key}. Check the node that added that."
            if _holds_nan(getattr(cond.get("control"), "cond_hint_original", None)):
                return "The ControlNet's picture holds NaN or infinity. Check the node that made it."
    return None


def _holds_nan(value: object) -> bool:
    """Minus infinity is left out, because masks hold it rightly."""
    if isinstance(value, list | tuple):
        return any(_holds_nan(item) for item in value if isinstance(item, Tensor))
    return isinstance(value, Tensor) and value.is_floating_point() and not bool((value.float() < math.inf).all())


def _widths(conds: Mapping[str, Sequence[Mapping[str, Any]]], keys: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Each prompt's name and width, in the order of `keys`."""
    for key in keys:
        tensors = ((name, cond.get(key)) for name, listed in conds.items() for cond in listed)
        yield from ((name, tensor.shape[-1]) for name, tensor in tensors if isinstance(tensor, Tensor) and tensor.ndim)


def _refused_input(again: Callable[[], object]) -> tuple[nn.Module, int, int] | None:
    """The last layer to be called, if it had an input of another width than its own: that one, and then its own."""
    last: list[tuple[nn.Module, int]] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        last[:] = [(layer, inputs[0].shape[-1])] if inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim else []

    with register_module_forward_pre_hook(note), suppress(*RAW_ERRORS):
        again()
    for layer, found in last:
        expected, weight = getattr(layer, "in_features", None), getattr(layer, "weight", None)
        if expected is None and isinstance(weight, Tensor) and weight.ndim == 1:  # a norm
            expected = len(weight)
        if isinstance(expected, int) and expected != found:
            return layer, found, expected
    return None


def _wrong_encoder(name: str, found: int, expected: int) -> str:
    return (
        f"The {name} prompt comes from the wrong text encoder. It has {_width(found)}, but this model expects "
        f"{_width(expected)}. In the node that loads the text encoder, choose this model's file and its type."
    )


def _width(width: int) -> str:
    return f"width {width}" + (f" (as from {_ENCODERS[width]})" if width in _ENCODERS else "")
