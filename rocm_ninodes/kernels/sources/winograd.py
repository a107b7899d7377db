# mypy: ignore-errors
"""Winograd's two transforms, with the norm before the first and the residual after the second."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .pieces import activated, reached


@triton.jit
def winograd_input(
    x: tensor,
    factors: tensor,
    scales: tensor,
    shifts: tensor,
    b: tensor,
    v: tensor,
    mode: tensor,
    height: tensor,
    width: tensor,
    channels: tensor,
    top: tensor,
    left: tensor,
    across: tensor,
    span: tensor,
    step: tensor,
    points: tensor,
    BLOCK: constexpr,
    gap: tensor = 0,
    edge: tensor = 0,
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
        values = tl.load(x + pixel[:, None] * channels + channel[None, :], inside[:, None] & real[None, :], 0.0)
        values = activated(values, factors, pixel, inside, scale, shift, mode)
        by_column = tl.sum(matrix[:, :, None] * values[None, :, :], 1)
        total += by_column[:, None, :] * tl.load(b + eight * 8 + row)[None, :, None]

    group = (tile.to(tl.int64) * points + eight[:, None, None]) * points + eight[None, :, None]
    used = (eight[:, None, None] < points) & (eight[None, :, None] < points) & real[None, None, :]
    tl.store(v + tile.to(tl.int64) * gap + group * channels + channel[None, None, :], total, used)


@triton.jit
def winograd_output(
    m: tensor,
    a: tensor,
    biases: tensor,
    out: tensor,
    gain: tensor,
    add: tensor,
    height: tensor,
    width: tensor,
    channels: tensor,
    top: tensor,
    left: tensor,
    across: tensor,
    points: tensor,
    BLOCK: constexpr,
    gap: tensor = 0,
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
    total = (total + tl.load(biases + channel, mask=real, other=0.0)[None, None, :]) * gain
    tl.store(target, total + tl.load(target, inside & (add > 0), 0.0), inside)
