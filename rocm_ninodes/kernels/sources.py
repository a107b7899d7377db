# mypy: ignore-errors
"""The kernels. `reference.py` says what each computes, with the same arguments.

A frame is `[H, W, C]`. Every size is a run-time argument, and every offset into a frame is 64-bit, because an
activation of a 4096 px picture has more than 2**31 values.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _activated(
    x: tensor, factors: tensor, pixel: tensor, inside: tensor, scale: tensor, shift: tensor, mode: tensor
) -> tensor:
    """`[pixels, channels]` after its norm and SiLU, and zero outside the frame."""
    x = x.to(tl.float32)
    if mode > 0:
        factor = tl.load(factors + pixel, mask=inside & (mode > 1), other=1.0)
        x = x * factor[:, None] * scale[None, :] + shift[None, :]
        x = tl.where(inside[:, None], x * tl.sigmoid(x), 0.0)
    return x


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
) -> None:
    """One program takes one tile and BLOCK channels, a row of the tile at a time."""
    tile, eight = tl.program_id(0), tl.arange(0, 8)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < channels
    scale = tl.load(scales + channel, mask=real, other=0.0)
    shift = tl.load(shifts + channel, mask=real, other=0.0)
    matrix = tl.load(b + eight[:, None] * 8 + eight[None, :])
    columns = left - 1 + tile % across * step + eight

    total = tl.zeros((8, 8, BLOCK), tl.float32)
    for row in range(span):
        y = top - 1 + tile // across * step + row
        inside = (eight < span) & (columns >= 0) & (columns < width) & (y >= 0) & (y < height)
        pixel = y.to(tl.int64) * width + columns
        values = tl.load(x + pixel[:, None] * channels + channel[None, :], inside[:, None] & real[None, :], 0.0)
        values = _activated(values, factors, pixel, inside, scale, shift, mode)
        by_column = tl.sum(matrix[:, :, None] * values[None, :, :], 1)
        total += by_column[:, None, :] * tl.load(b + eight * 8 + row)[None, :, None]

    group = (tile.to(tl.int64) * points + eight[:, None, None]) * points + eight[None, :, None]
    used = (eight[:, None, None] < points) & (eight[None, :, None] < points) & real[None, None, :]
    tl.store(v + group * channels + channel[None, None, :], total, used)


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
) -> None:
    """One program takes one tile and BLOCK channels, a column of points at a time."""
    tile, eight = tl.program_id(0), tl.arange(0, 8)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = channel < channels
    matrix = tl.load(a + eight[:, None] * 8 + eight[None, :])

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


@triton.jit
def implicit_conv(
    x: tensor,
    factors: tensor,
    scales: tensor,
    shifts: tensor,
    filters: tensor,
    biases: tensor,
    out: tensor,
    mode: tensor,
    gain: tensor,
    add: tensor,
    height: tensor,
    width: tensor,
    channels: tensor,
    outputs: tensor,
    top: tensor,
    left: tensor,
    rows: tensor,
    columns: tensor,
    zoom: tensor,
    PIXELS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One program takes PIXELS pixels and OUTPUTS channels. Its GEMM gathers each operand from the frame itself."""
    index = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    y, over, wanted, real = top + index // columns, left + index % columns, index < rows * columns, output < outputs

    total = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    parts = tl.cdiv(channels, DEPTH)
    for part in range(9 * parts):
        position, channel = part // parts, part % parts * DEPTH + tl.arange(0, DEPTH)
        row, column, deep = y + position // 3 - 1, over + position % 3 - 1, channel < channels
        inside = wanted & (row >= 0) & (row < height << zoom) & (column >= 0) & (column < width << zoom)
        pixel = (row >> zoom).to(tl.int64) * width + (column >> zoom)
        values = tl.load(x + pixel[:, None] * channels + channel[None, :], inside[:, None] & deep[None, :], 0.0)
        scale = tl.load(scales + channel, mask=deep, other=0.0)
        shift = tl.load(shifts + channel, mask=deep, other=0.0)
        values = _activated(values, factors, pixel, inside, scale, shift, mode).to(x.dtype.element_ty)
        place = (position * channels + channel[:, None]) * outputs + output[None, :]
        total = tl.dot(values, tl.load(filters + place, deep[:, None] & real[None, :], 0.0), total)

    target = out + (y.to(tl.int64) * (width << zoom) + over)[:, None] * outputs + output[None, :]
    kept = wanted[:, None] & real[None, :]
    total = (total + tl.load(biases + output, mask=real, other=0.0)[None, :]) * gain
    tl.store(target, (total + tl.load(target, kept & (add > 0), 0.0).to(tl.float32)).to(out.dtype.element_ty), kept)
