"""Between the host's tensors and the engine's clips."""

from typing import Any

from torch import Tensor


def to_clip(tensor: Tensor) -> Tensor:
    """`[B, C, H, W]` or `[B, C, T, H, W]`, as the host's models take them, to `[B, T, H, W, C]`."""
    return (tensor if tensor.ndim == 5 else tensor.unsqueeze(2)).movedim(1, -1)


def from_clip(vae: Any, clip: Tensor) -> Tensor:
    """The reverse of `to_clip`, for an image or a video VAE."""
    return (clip if vae.latent_dim == 3 else clip.squeeze(1)).movedim(-1, 1)
