"""Winograd's output transform, with the bias and the residual after it."""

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
    Variant,
    Work,
    cdiv,
    constexpr,
    source,
)
from ..pieces import (
    TRIAL_HEIGHT,
    TRIAL_OUTPUTS,
    TRIAL_WIDTH,
    store,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def winograd_output(
    m: AlignedFloats,
    a: Floats,
    biases: Floats,
    out: AlignedFloats,
    add: Int,
    height: Int,
    width: Int,
    channels: AlignedInt,
    top: Int,
    left: Int,
    across: Int,
    points: Int,
    gap: AlignedInt,
    BLOCK: constexpr,
) -> None:
    """One program takes one tile and BLOCK channels, a column of points at a time."""
    tile, eight = tl.program_id(0), tl.arange(0, 8)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < channels
    matrix = tl.load(a + eight[:, None] * 8 + eight[None, :])

    m += tile.to(tl.int64) * gap
    total = tl.zeros((8, 8, BLOCK), tl.float32)
    for column in range(points):
        group = (tile.to(tl.int64) * points + column) * points + eight
        values = tl.load(
            m + group[:, None] * channels + channel[None, :], (eight < points)[:, None] & real[None, :], 0.0
        )
        by_row = tl.sum(matrix[:, :, None] * values[None, :, :], 1)
        total += by_row[:, None, :] * tl.load(a + eight * 8 + column)[None, :, None]

    down, over = eight[:, None, None], eight[None, :, None]
    y, x = top + tile // across * 6 + down, left + tile % across * 6 + over
    inside = (down < 6) & (over < 6) & (y < height) & (x < width) & real[None, None, :]
    target = out + (y.to(tl.int64) * width + x) * channels + channel[None, None, :]
    total = total + tl.load(biases + channel, mask=real, other=0.0)[None, None, :]
    tl.store(target, total + tl.load(target, inside & (add > 0), 0.0), inside)


def reference(
    m: Tensor,
    a: Tensor,
    biases: Tensor,
    out: Tensor,
    add: int,
    channels: int,
    top: int,
    left: int,
    across: int,
    points: int,
    **others: object,
) -> None:
    """`m`, `[tiles, points**2 * K + gap]`, into tiles of 6x6 pixels of `out` from (top, left)."""
    matrix, m = a[:6, :points], m.flatten(1)[:, : points**2 * channels]
    tiles = torch.einsum("yp,xq,daqpk->dyaxk", matrix, matrix, m.reshape(-1, across, points, points, channels))
    store(tiles.reshape(-1, 6 * across, channels) + biases, out[top:, left:], add)


def trials(variant: Variant, draw: Draw) -> Calls:
    """Tiles that reach past the frame, written and added."""
    for origin, points, add in ((0, 7, 0), (6, 8, 1)):
        m, out = (6, points**2 * TRIAL_OUTPUTS + 32 * add), (TRIAL_HEIGHT, TRIAL_WIDTH, TRIAL_OUTPUTS)
        place = {
            "height": TRIAL_HEIGHT,
            "width": TRIAL_WIDTH,
            "channels": TRIAL_OUTPUTS,
            "top": origin,
            "left": origin,
            "across": 3,
        }
        sizes = {"add": add, "points": points, "gap": 32 * add}
        yield {**draw(m=m, a=(8, 8), biases=(TRIAL_OUTPUTS,), out=out), **place, **sizes}


def _grid(k: Any) -> Grid:
    return len(k.m), cdiv(k.channels, k.BLOCK), 1


def _work(k: Any) -> Work:
    return Work(k.m.nbytes + 4 * len(k.m) * 36 * k.channels * (1 + k.add), 34 * k.m.numel())


_SETTINGS = [Setting("fp32", (block,), block // 32) for block in (32, 128)]
OPERATION = Operation(winograd_output, reference, _SETTINGS, _grid, _work, trials, lanes="BLOCK")
