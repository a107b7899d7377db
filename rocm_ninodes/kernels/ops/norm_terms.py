"""A GroupNorm's terms from what `moments` has found."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...policy import DTYPES
from ..operation import (
    Calls,
    Draw,
    Float,
    Floats,
    Grid,
    Int,
    Operation,
    Setting,
    Variant,
    Work,
    constexpr,
    source,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def norm_terms(
    found: Floats,
    gains: Floats,
    biases: Floats,
    scales: Floats,
    shifts: Floats,
    peak: Floats,
    epsilon: Float,
    pixels: Int,
    channels: Int,
    size: Int,
    parts: Int,
    GROUPS: constexpr,
    PARTS: constexpr,
) -> None:
    """One program does it all, a channel of every group at a time."""
    width, part = channels // GROUPS, tl.arange(0, PARTS)
    first, real = tl.arange(0, GROUPS) * width, (part < parts)[None, :]
    source = found + first[:, None] * parts + part[None, :]
    share = (tl.maximum(tl.minimum(size, pixels - part * size), 0).to(tl.float32) / pixels / width)[None, :]

    total = tl.zeros((GROUPS, PARTS), tl.float32)
    for index in range(width):
        total += share * tl.load(source + index * parts, real, 0.0)
    mean, total = tl.sum(total, 1), tl.zeros((GROUPS, PARTS), tl.float32)
    for index in range(width):
        apart = tl.load(source + index * parts, real, 0.0) - mean[:, None]
        total += share * (tl.load(source + (channels + index) * parts, real, 0.0) + apart * apart)
    factor, highest = tl.rsqrt(tl.sum(total, 1) + epsilon), tl.zeros((GROUPS,), tl.float32)

    for index in range(width):
        scale = tl.load(gains + first + index) * factor
        shift = tl.load(biases + first + index) - mean * scale
        tl.store(scales + first + index, scale)
        tl.store(shifts + first + index, shift)
        largest = tl.max(tl.load(source + (2 * channels + index) * parts, real, 0.0), 1)
        highest = tl.maximum(highest, largest * tl.abs(scale) + tl.abs(shift))
    tl.store(peak, tl.max(highest, 0))


def reference(
    found: Tensor,
    gains: Tensor,
    biases: Tensor,
    scales: Tensor,
    shifts: Tensor,
    peak: Tensor,
    epsilon: float,
    pixels: int,
    channels: int,
    size: int,
    parts: int,
    GROUPS: int,
    **others: object,
) -> None:
    """From what `moments` found: a GroupNorm as `x * scales + shifts`, and a bound on its result."""
    means, variances, peaks = found.double().view(3, GROUPS, -1, parts)
    counts = (pixels - size * torch.arange(parts, device=found.device)).clamp_max(size).double()
    shares = counts / (pixels * channels // GROUPS)
    mean = (shares * means).sum((1, 2), keepdim=True)
    variance = (shares * (variances + (means - mean) ** 2)).sum((1, 2), keepdim=True)
    scale = gains.view(GROUPS, -1, 1) * (variance + epsilon).rsqrt()
    scales.copy_(scale.flatten())
    shifts.copy_(biases - (mean * scale).flatten())
    peak.copy_((peaks.amax(2).flatten() * scales.abs() + shifts.abs()).amax())


def trials(variant: Variant, draw: Draw) -> Calls:
    """Three parts, of which the last is short."""
    tensors = draw(found=(3, 96, 3), gains=(96,), biases=(96,), scales=(96,), shifts=(96,), peak=())
    tensors["found"].abs_()
    yield {**tensors, "epsilon": 0.01, "pixels": 143, "channels": 96, "size": 70, "parts": 3}


def _grid(k: Any) -> Grid:
    return 1, 1, 1


def _work(k: Any) -> Work:
    return Work(2 * k.found.nbytes)


_SETTINGS = [Setting(dtype, (32, 128), 8) for dtype in DTYPES]
OPERATION = Operation(norm_terms, reference, _SETTINGS, _grid, _work, trials)
