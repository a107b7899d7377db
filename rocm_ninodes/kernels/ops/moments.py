"""GroupNorm's statistics in one pass over the picture."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...policy import DTYPES
from ..operation import (
    AlignedInt,
    AlignedStored,
    Calls,
    Draw,
    Floats,
    Grid,
    Int,
    Operation,
    Setting,
    Variant,
    Work,
    cdiv,
    constexpr,
    source,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def moments(
    x: AlignedStored,
    found: Floats,
    pixels: Int,
    channels: AlignedInt,
    size: Int,
    parts: Int,
    PIXELS: constexpr,
    BLOCK: constexpr,
) -> None:
    """One program takes one part and BLOCK channels. It sums differences from a rough mean, which cannot cancel."""
    part, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    count, real, lane = tl.minimum(size, pixels - part * size), channel < channels, tl.arange(0, PIXELS)
    x += part.to(tl.int64) * size * channels + channel[None, :]
    spread = (lane * (count // PIXELS)).to(tl.int64)
    pivot = tl.sum(tl.load(x + spread[:, None] * channels, real[None, :], 0.0).to(tl.float32), 0) * (1.0 / PIXELS)

    sums = tl.zeros((PIXELS, BLOCK), tl.float32)
    squares, peaks = sums, sums
    for start in range(0, count, PIXELS):
        inside = (start + lane < count)[:, None] & real[None, :]
        values = tl.load(x + (start + lane).to(tl.int64)[:, None] * channels, inside, 0.0).to(tl.float32)
        apart = tl.where(inside, values - pivot[None, :], 0.0)
        sums, squares, peaks = sums + apart, squares + apart * apart, tl.maximum(peaks, tl.abs(values))

    offset, target = tl.sum(sums, 0) / count, found + channel * parts + part
    tl.store(target, pivot + offset, real)
    tl.store(target + channels * parts, tl.maximum(tl.sum(squares, 0) / count - offset * offset, 0.0), real)
    tl.store(target + 2 * channels * parts, tl.max(peaks, 0), real)


def reference(x: Tensor, found: Tensor, pixels: int, channels: int, size: int, **others: object) -> None:
    """For each `size` pixels of `x`, each channel's mean, variance and peak, into `found`: `[3, C, parts]`."""
    for index, part in enumerate(x.view(pixels, channels).split(size)):
        variance, mean = torch.var_mean(part.double(), 0, correction=0)
        found[:, :, index] = torch.stack([mean, variance, part.abs().amax(0).double()])


def trials(variant: Variant, draw: Draw) -> Calls:
    """Three parts, of which the last is short."""
    yield {**draw(x=(143, 96), found=(3, 96, 3)), "pixels": 143, "channels": 96, "size": 70, "parts": 3}


def _grid(k: Any) -> Grid:
    return cdiv(k.channels, k.BLOCK), k.parts, 1


def _work(k: Any) -> Work:
    return Work(k.x.nbytes + k.found.nbytes, 5 * k.x.numel())


_SETTINGS = [Setting(dtype, (32, 64), 4) for dtype in DTYPES]
OPERATION = Operation(moments, reference, _SETTINGS, _grid, _work, trials)
