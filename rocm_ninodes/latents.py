"""Checks on the tensors that the nodes are given. Each error names the likely cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .errors import NinodesError
from .records.journal import decision

_FAMILIES = {
    4: "SD1.5 or SDXL",
    12: "Mochi",
    16: "Flux.1, SD3, WAN 2.1, Qwen-Image or Hunyuan Video",
    24: "MiniMax H3",
    32: "Hunyuan Video 1.5",
    48: "WAN 2.2 5B",
    64: "Qwen-Image 2.1, Hunyuan Image or Stable Audio",
    128: "Flux.2 or LTX",
}


def is_finite(tensor: Tensor) -> bool:
    """Whether a tensor holds no NaN and no infinity. It allocates nothing of the tensor's size."""
    return tensor.numel() == 0 or bool(torch.isfinite(tensor.amin()) & torch.isfinite(tensor.amax()))


@decision("values")
def check_values(tensor: Tensor, what: str, advice: str) -> None:
    """Raise if a batch is empty, or if one of its items holds NaN or infinity."""
    if tensor.numel() == 0:
        raise NinodesError(
            f"The {what} is empty: its shape is {list(tensor.shape)}. "
            "Check the batch size, the size and the frame count in the nodes that made it."
        )
    if not is_finite(tensor):
        index = next(index for index, item in enumerate(tensor) if not is_finite(item))
        raise NinodesError(f"Batch item {index} of the {what} holds NaN or infinity. {advice}")


@decision("latent layout")
def check_layout(shape: Sequence[int], channels: int | None, dimensions: int, consumer: str) -> None:
    """Raise unless a latent has the channels and the dimensions (2 for images, 3 for video) that are expected."""
    if channels is not None and len(shape) > 1 and shape[1] != channels:
        raise NinodesError(
            f"The latent has {_channels(shape[1])}, but this {consumer} expects {_channels(channels)}. "
            "Use a model, a VAE and a latent of the same family."
        )
    if dimensions == 3 and len(shape) == 4:
        raise NinodesError(
            f"The latent {list(shape)} is an image latent, [B, C, H, W], but this is a video {consumer}, which "
            f"expects [B, C, T, H, W]. Use the {consumer} that belongs to the model that made the latent."
        )
    if dimensions > 1 and len(shape) not in (4, 5):
        raise NinodesError(
            f"The latent {list(shape)} is neither an image, [B, C, H, W], nor a video, [B, C, T, H, W]. "
            f"Use the {consumer} that belongs to the model that made the latent."
        )


@contextmanager
def diagnosed(shape: Sequence[int], channels: int | None, dimensions: int, consumer: str) -> Iterator[None]:
    """If stock's code fails on a latent of the wrong layout, say that in place of its raw error.

    Some models accept other layouts than they declare, so the check cannot come first.
    """
    try:
        yield
    except NinodesError:
        raise
    except (RuntimeError, ValueError, IndexError):
        check_layout(shape, channels, dimensions, consumer)
        raise


def _channels(count: int) -> str:
    return f"{count} channels" + (f" (as in {_FAMILIES[count]})" if count in _FAMILIES else "")
