# mypy: ignore-errors
"""GroupNorm's statistics in one pass over the picture."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def moments(
    x: tensor,
    found: tensor,
    pixels: tensor,
    channels: tensor,
    size: tensor,
    parts: tensor,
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


@triton.jit
def norm_terms(
    found: tensor,
    gains: tensor,
    biases: tensor,
    scales: tensor,
    shifts: tensor,
    peak: tensor,
    epsilon: tensor,
    pixels: tensor,
    channels: tensor,
    size: tensor,
    parts: tensor,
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
