# mypy: ignore-errors
"""A kernel that the engine does not use. It stays for programs written against 0.1.0."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .pieces import activated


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
        values = activated(values, factors, pixel, inside, scale, shift, mode).to(x.dtype.element_ty)
        place = (position * channels + channel[:, None]) * outputs + output[None, :]
        total = tl.dot(values, tl.load(filters + place, deep[:, None] & real[None, :], 0.0), total)

    target = out + (y.to(tl.int64) * (width << zoom) + over)[:, None] * outputs + output[None, :]
    kept = wanted[:, None] & real[None, :]
    total = (total + tl.load(biases + output, mask=real, other=0.0)[None, :]) * gain
    tl.store(target, (total + tl.load(target, kept & (add > 0), 0.0).to(tl.float32)).to(out.dtype.element_ty), kept)
