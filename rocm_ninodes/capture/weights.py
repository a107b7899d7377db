"""The VAE weights that a replay needs: one safetensors file for each fingerprint, beside the captures."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import CaptureError


def narrowed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU, each in 16 bits if that loses nothing."""
    result = {}
    for name in sorted(weights):
        exact = weights[name].detach().to("cpu", torch.float32, copy=True).contiguous()
        forms = (exact.to(dtype) for dtype in (torch.float16, torch.bfloat16))
        result[name] = next((form for form in forms if torch.equal(form.float(), exact)), exact)
    return result


def file_name(weights: Mapping[str, Tensor]) -> str:
    """A name that follows from the weights' names, shapes and bytes."""
    digest = hashlib.sha256()
    for name, weight in sorted(weights.items()):
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        digest.update(weight.reshape(-1).view(torch.uint8).numpy().data)
    return f"vae-{digest.hexdigest()[:16]}.safetensors"


def load_weights(folder: Path, name: object) -> dict[str, Tensor]:
    """The weights that a capture names, checked against their fingerprint."""
    if not isinstance(name, str) or not re.fullmatch(r"vae-[0-9a-f]{16}\.safetensors", name):
        raise CaptureError("it names its weights in a way that no capture does")
    if not (folder / name).is_file():
        raise CaptureError(f"its weights are missing: {name} must lie beside it")
    try:
        weights = safetensors.torch.load_file(folder / name)
    except (OSError, safetensors.SafetensorError):
        weights = {}
    if file_name(weights) != name:
        raise CaptureError(f"its weights file {name} is cut short or changed")
    return weights
