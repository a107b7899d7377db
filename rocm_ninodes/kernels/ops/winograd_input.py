"""Winograd's input transform, with the norm and SiLU before it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..operation import (
    AlignedFloats,
    AlignedInt,
    Calls,
    Draw,
    Floats,
    Grid,
    Int,
    Operation,
    Setting,
    StridedFloats,
    Variant,
    Work,
    cdiv,
    constexpr,
    source,
)
from ..pieces import (
    TRIAL_CHANNELS,
    activated,
    frames,
    reached,
    window_of,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def winograd_input(
    x: StridedFloats,
    factors: Floats,
    scales: Floats,
    shifts: Floats,
    b: Floats,
    v: AlignedFloats,
    mode: Int,
    height: Int,
    width: Int,
    channels: AlignedInt,
    pixel_stride: AlignedInt,
    top: Int,
    left: Int,
    across: Int,
    span: Int,
    step: Int,
    points: Int,
    gap: AlignedInt,
    edge: Int,
    BLOCK: constexpr,
) -> None:
    """One program takes one tile and BLOCK channels, a row of the tile at a time."""
    tile, eight = tl.program_id(0), tl.arange(0, 8)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < channels
    scale = tl.load(scales + channel, mask=real, other=0.0)
    shift = tl.load(shifts + channel, mask=real, other=0.0)
    matrix = tl.load(b + eight[:, None] * 8 + eight[None, :])
    columns = reached(left - 1 + tile % across * step + eight, width, edge)

    total = tl.zeros((8, 8, BLOCK), tl.float32)
    for row in range(span):
        y = reached(top - 1 + tile // across * step + row, height, edge)
        inside = (eight < span) & (columns >= 0) & (columns < width) & (y >= 0) & (y < height)
        pixel = y.to(tl.int64) * width + columns
        values = tl.load(x + pixel[:, None] * pixel_stride + channel[None, :], inside[:, None] & real[None, :], 0.0)
        values = activated(values, factors, pixel, inside, scale, shift, mode)
        by_column = tl.sum(matrix[:, :, None] * values[None, :, :], 1)
        total += by_column[:, None, :] * tl.load(b + eight * 8 + row)[None, :, None]

    group = (tile.to(tl.int64) * points + eight[:, None, None]) * points + eight[None, :, None]
    used = (eight[:, None, None] < points) & (eight[None, :, None] < points) & real[None, None, :]
    tl.store(v + tile.to(tl.int64) * gap + group * channels + channel[None, None, :], total, used)


def reference(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    b: Tensor,
    v: Tensor,
    mode: int,
    channels: int,
    top: int,
    left: int,
    across: int,
    span: int,
    step: int,
    points: int,
    edge: int,
    **others: object,
) -> None:
    """Tiles of `span` pixels, `step` apart from (top - 1, left - 1), into `v`: `[tiles, points**2 * C + gap]`."""
    size = (len(v) // across - 1) * step + span, (across - 1) * step + span
    window = window_of(x, factors, scales, shifts, mode, top - 1, left - 1, *size, edge)
    matrix, tiles = b[:points, :span], window.unfold(0, span, step).unfold(1, span, step)
    result = torch.einsum("py,qx,dacyx->daqpc", matrix, matrix, tiles)
    v.view(len(v), -1)[:, : points**2 * channels] = result.reshape(len(v), -1)


def trials(variant: Variant, draw: Draw) -> Calls:
    """Plain and upsampling tiles, at the frame's edges and inside it."""
    shapes = ((0, 5, 3, 7, 0), (6, 8, 6, 8, 32), (0, 8, 6, 8, 0))
    for frame, (origin, span, step, points, gap) in zip(frames(draw), shapes, strict=True):
        sizes = {"top": origin, "left": origin, "across": 3, "span": span, "step": step, "points": points, "gap": gap}
        yield {**frame, **draw(b=(8, 8), v=(6, points**2 * TRIAL_CHANNELS + gap)), **sizes}


def _grid(k: Any) -> Grid:
    return len(k.v), cdiv(k.channels, k.BLOCK), 1


def _work(k: Any) -> Work:
    return Work(k.v.nbytes + 4 * len(k.v) * k.step**2 * k.channels, 46 * k.v.numel())


_SETTINGS = [Setting("fp32", (block,), block // 32) for block in (32, 128)]
OPERATION = Operation(winograd_input, reference, _SETTINGS, _grid, _work, trials, lanes="BLOCK")
