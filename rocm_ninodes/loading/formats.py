"""Sound files that ComfyUI's own loaders cannot use: other programs' quantizations and namings, and shards.

These explain a load that has failed or has ignored the scales. A tensor's name alone is never the reason to refuse.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_PLAIN = "an fp8 or bf16 version of the model"
REPACKAGED = "Download the single file that is packaged for ComfyUI, which the model's template links to."
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale")
_UNSCALED = 16
"""Quantizers spread their numbers up to 127 or 448, and a layer's true weights lie near 0."""
_SHARD = re.compile(r"[-_.]0*(\d+)-of-0*(\d+)\.\w+$")


class Diagnosis(NamedTuple):
    """What a file is, as the end of "NAME is ...", and what would load it."""

    what: str
    advice: str


class _Mark(NamedTuple):
    pattern: str
    """Found in a tensor's name."""
    diagnosis: Diagnosis


UNREAD_SCALES = Diagnosis(
    "quantized in a way that this ComfyUI does not read: it would ignore the scales, and the result would be noise",
    "Use the file that the model's template links to, or an fp16 or bf16 version. If it is that one, update ComfyUI.",
)


def _quantized(by: str, loader: str = "") -> Diagnosis:
    advice = f"Load it with {loader}, or use {_PLAIN}." if loader else f"Use {_PLAIN}."
    return Diagnosis(f"quantized with {by}, which ComfyUI's own loaders do not read", advice)


_BITSANDBYTES = "a bitsandbytes loader, such as that of ComfyUI_bitsandbytes_NF4"
_QUANTIZATIONS = (
    _Mark(r"bitsandbytes__nf4$", _quantized("bitsandbytes NF4", _BITSANDBYTES)),
    _Mark(r"bitsandbytes__fp4$", _quantized("bitsandbytes FP4", _BITSANDBYTES)),
    _Mark(r"\.SCB$", _quantized("bitsandbytes int8")),
    _Mark(
        r"\.(wscales|smooth_orig|smooth_factor)$",
        _quantized("Nunchaku's SVDQuant", "ComfyUI-nunchaku, which needs an NVIDIA GPU"),
    ),
    _Mark(r"\.(qweight|qzeros)$", _quantized("GPTQ or AWQ")),
    _Mark(r"\.weight\._data(\._data)?$", _quantized("optimum-quanto")),
    _Mark(r"\._weight_(qdata|scale)$", _quantized("torchao")),
    _Mark(r"\.W_q$", _quantized("HQQ")),
    _Mark(r"\.weight_packed$", _quantized("compressed-tensors")),
    _Mark(r"\.weight_scale_inv$", _quantized("the block-wise fp8 of transformers")),
    _Mark(r"\.encoded_exponent$", _quantized("DFloat11", "a DFloat11 loader, which needs an NVIDIA GPU")),
    _Mark(r"\.(svd_up|zero_point)$", _quantized("SDNQ")),
)
_NAMINGS = (
    _Mark(
        r"^blocks\.0\.(pos_embedding\.embedding|ffn\.gate\.0)\.weight$",
        Diagnosis(
            "WAN's umt5 text encoder in its original naming, which ComfyUI's own loaders do not read",
            "Load it with ComfyUI-WanVideoWrapper, or use umt5_xxl_fp8_e4m3fn_scaled.safetensors or "
            "umt5_xxl_fp16.safetensors.",
        ),
    ),
    _Mark(
        r"^(condition_embedder|time_text_embed|time_guidance_embed|all_x_embedder)\.|^transformer\.transformer_blocks\."
        r"|^(decoder|encoder)\.(mid_block|up_blocks\.0)\.resnets\.0\.",
        Diagnosis("a model in the naming of the diffusers library, in which this ComfyUI does not know it", REPACKAGED),
    ),
)


def quantization_of(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, readable: Collection[str]
) -> Diagnosis | None:
    """A quantization that ComfyUI does not read. `readable` are those of ComfyUI's own that this version does."""
    own = _own_quantizations(tensors, metadata)
    if newer := sorted(own - set(readable)):
        what = f"quantized as {newer[0][:40]!a}, which this version of ComfyUI does not read"
        return Diagnosis(what, f"Update ComfyUI, or use {_PLAIN}.")
    if own:
        return None
    if found := _marked(tensors, _QUANTIZATIONS):
        return found
    packed = (
        getattr(tensor, "dtype", None) == torch.uint32 for key, tensor in tensors.items() if key.endswith(".weight")
    )
    return _quantized("Apple's MLX") if any(key.endswith(".biases") for key in tensors) and any(packed) else None


def scaled_shapes(tensors: Mapping[str, Tensor]) -> frozenset[torch.Size]:
    """Of the weights that mean nothing without a scale, whoever quantized them: integers, and fp8 that has one."""

    def is_scaled(layer: str, weight: Tensor) -> bool:
        if not weight.is_floating_point():
            return True
        return weight.itemsize == 1 and any(layer + name in tensors for name in _SCALES)

    weights = (
        (key, tensor) for key, tensor in tensors.items() if key.endswith(".weight") and isinstance(tensor, Tensor)
    )
    return frozenset(
        weight.shape for key, weight in weights if weight.ndim > 1 and is_scaled(key[: -len("weight")], weight)
    )


def holds_bare_numbers(weights: Iterable[Tensor], shapes: Collection[torch.Size]) -> bool:
    """Whether a built model has taken numbers of those shapes as its weights, without their scales."""
    return any(
        weight[:8].float().abs().max() > _UNSCALED for weight in weights if weight.shape in shapes and weight.numel()
    )


def naming_of(names: Collection[str]) -> Diagnosis | None:
    """Another program's names for a model's weights. ComfyUI reads them for some models, and not for others."""
    return _marked(names, _NAMINGS)


def shard_of(file_name: str) -> Diagnosis | None:
    """One of the numbered files into which a model was split."""
    if (found := _SHARD.search(file_name)) and found[2] != "1":
        return Diagnosis(f"only part {found[1]} of {found[2]} of a model, and ComfyUI loads one whole file", REPACKAGED)
    return None


def _marked(names: Collection[str], marks: Collection[_Mark]) -> Diagnosis | None:
    return next((mark.diagnosis for mark in marks if any(map(re.compile(mark.pattern).search, names))), None)


def _own_quantizations(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> set[str]:
    """ComfyUI's formats are named for each layer, in the file's metadata or in a small tensor of JSON."""
    try:
        layers = list(json.loads((metadata or {}).get("_quantization_metadata", '{"layers": {}}'))["layers"].values())
        small = (tensor for key, tensor in tensors.items() if key.endswith(".comfy_quant") and tensor.numel() < 4096)
        layers += [json.loads(bytes(tensor.tolist())) for tensor in small]
        return {str(layer["format"]) for layer in layers}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return set()
