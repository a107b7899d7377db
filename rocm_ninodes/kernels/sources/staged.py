# mypy: ignore-errors
"""A convolution on the 16-bit matrix units. Its operands are laid out first, so that its loop only multiplies.

fp32 operands are divided by their units on the way to fp16, and the sums are multiplied by them again.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .pieces import activated, reached, units


@triton.jit
def _line(
    x: tensor,
    factors: tensor,
    y: tensor,
    column: tensor,
    channel: tensor,
    scale: tensor,
    shift: tensor,
    mode: tensor,
    height: tensor,
    width: tensor,
    channels: tensor,
    edge: tensor,
) -> tensor:
    """`[columns, channels]` of one row, activated and padded."""
    y = reached(y, height, edge)
    inside = (column >= 0) & (column < width) & (y >= 0) & (y < height)
    pixel = y.to(tl.int64) * width + column
    wanted = inside[:, None] & (channel < channels)[None, :]
    values = tl.load(x + pixel[:, None] * channels + channel[None, :], wanted, 0.0)
    return activated(values, factors, pixel, inside, scale, shift, mode)


@triton.jit
def stage(
    x: tensor,
    factors: tensor,
    scales: tensor,
    shifts: tensor,
    peak: tensor,
    staged: tensor,
    growth: tensor,
    mode: tensor,
    edge: tensor,
    height: tensor,
    width: tensor,
    channels: tensor,
    top: tensor,
    left: tensor,
    groups: tensor,
    columns: tensor,
    depth: tensor,
    PAIRED: constexpr,
    PIXELS: constexpr,
    DEPTH: constexpr,
    STRIP: constexpr,
) -> None:
    """One program takes PIXELS columns and DEPTH channels down STRIP groups. The grid's last axis is the frame."""
    parts, frame = depth // DEPTH, tl.program_id(2).to(tl.int64)
    place = tl.program_id(0) // parts * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(0) % parts * DEPTH + tl.arange(0, DEPTH)
    column, kept = reached(left + place, width, edge), (place < columns)[:, None]
    scale = tl.load(scales + channel, mask=channel < channels, other=0.0)
    shift = tl.load(shifts + channel, mask=channel < channels, other=0.0)
    x, factors = x + frame * height * width * channels, factors + frame * height * width
    inverse = 1.0
    if x.dtype.element_ty == tl.float32:
        _, inverse = units(peak, growth)

    first, pitch = tl.program_id(1) * STRIP, columns * depth
    last = tl.minimum(first + STRIP, groups)
    target = (
        staged + (frame * groups + first) * (4 if PAIRED else 1) * pitch + place[:, None] * depth + channel[None, :]
    )
    if PAIRED:
        d0, d1 = tl.zeros((PIXELS, DEPTH), tl.float32), tl.zeros((PIXELS, DEPTH), tl.float32)
        for group in range(first - 1, last):  # the first turn only reads
            y = top + 2 * group + 2
            d2 = _line(x, factors, y, column, channel, scale, shift, mode, height, width, channels, edge) * inverse
            d3 = _line(x, factors, y + 1, column, channel, scale, shift, mode, height, width, channels, edge) * inverse
            if group >= first:
                tl.store(target, (d1 + d2).to(staged.dtype.element_ty), kept)
                tl.store(target + pitch, (d2 - d1).to(staged.dtype.element_ty), kept)
                tl.store(target + 2 * pitch, (d0 - d2).to(staged.dtype.element_ty), kept)
                tl.store(target + 3 * pitch, (d3 - d1).to(staged.dtype.element_ty), kept)
                target += 4 * pitch
            d0, d1 = d2, d3
    else:
        for group in range(first, last):
            values = _line(x, factors, top + group, column, channel, scale, shift, mode, height, width, channels, edge)
            tl.store(target, (values * inverse).to(staged.dtype.element_ty), kept)
            target += pitch


@triton.jit
def pack_filters(
    weight: tensor,
    matrix: tensor,
    peak: tensor,
    packed: tensor,
    outputs: tensor,
    channels: tensor,
    taps: tensor,
    passes: tensor,
    positions: tensor,
    width: tensor,
    depth: tensor,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One program takes OUTPUTS by DEPTH filters of one tap."""
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    within, part, tap = tl.arange(0, DEPTH), tl.program_id(1), tl.program_id(2)
    channel = part * DEPTH + within
    real = (output < outputs)[:, None] & (channel < channels)[None, :]
    source = weight + ((output[:, None] * channels + channel[None, :]) * taps + tap) * 9
    inverse = 1.0
    if weight.dtype.element_ty == tl.float32:
        _, inverse = units(peak, 1.0)

    for row in range(passes * positions):
        total = tl.zeros((OUTPUTS, DEPTH), tl.float32)
        for index in tl.static_range(9):
            total += tl.load(source + index, real, 0.0).to(tl.float32) * tl.load(matrix + row * 9 + index)
        step = ((row // positions * taps + tap) * positions + row % positions) * (depth // DEPTH) + part
        target = packed + (step * width + output[:, None]) * DEPTH + within[None, :]
        tl.store(target, (total * inverse).to(packed.dtype.element_ty))


@triton.jit
def _accumulate(
    total: tensor,
    staged: tensor,
    pixels: tensor,
    filters: tensor,
    outputs: tensor,
    taps: tensor,
    plane: tensor,
    lines: tensor,
    pitch: tensor,
    run: tensor,
    width: tensor,
    DEPTH: constexpr,
) -> tensor:
    """Add `taps * lines` stretches of `run` values, which lie in a row in memory, times their filters."""
    for stretch in range(taps * lines):
        source = staged + stretch // lines * plane + stretch % lines * pitch
        for start in range(0, run, DEPTH):
            total = tl.dot(tl.load(source + start + pixels), tl.load(filters + outputs), total)
            filters += width * DEPTH
    return total


@triton.jit
def _finish(total: tensor, bias: tensor, target: tensor, kept: tensor, add: tensor) -> None:
    total += bias[None, :] + tl.load(target, kept & (add > 0), 0.0).to(tl.float32)
    tl.store(target, total.to(target.dtype.element_ty), kept)


@triton.jit
def staged_conv(
    staged: tensor,
    filters: tensor,
    biases: tensor,
    peak: tensor,
    filter_peak: tensor,
    out: tensor,
    growth: tensor,
    add: tensor,
    taps: tensor,
    lines: tensor,
    columns: tensor,
    depth: tensor,
    width: tensor,
    zoom: tensor,
    stride: tensor,
    height: tensor,
    breadth: tensor,
    outputs: tensor,
    top: tensor,
    left: tensor,
    rows: tensor,
    across: tensor,
    PAIRED: constexpr,
    PIXELS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One program takes PIXELS places and OUTPUTS channels. The grid's other axes are the phase and the frame."""
    parts, phase, frame = width // OUTPUTS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    index = tl.program_id(0) // parts * PIXELS + tl.arange(0, PIXELS)
    output, within = tl.program_id(0) % parts * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, DEPTH)
    place = tl.minimum(index, rows * across - 1)  # the last program repeats a place, so that no load needs a mask
    y, x, pitch, size = place // across, place % across, columns * depth, 3 - zoom
    plane = pitch.to(tl.int64) * lines
    pixels = (y * (4 if PAIRED else stride) * pitch + x * stride * depth)[:, None] + within[None, :]
    weights = output[None, :] * DEPTH + within[:, None]
    staged += frame * plane + phase // 2 * pitch + phase % 2 * depth

    run, zeros = size * depth, tl.zeros((PIXELS, OUTPUTS), tl.float32)
    if PAIRED:
        each = taps * run * width
        a = _accumulate(zeros, staged, pixels, filters, weights, taps, plane, 1, pitch, run, width, DEPTH)
        b = _accumulate(
            zeros, staged + pitch, pixels, filters + each, weights, taps, plane, 1, pitch, run, width, DEPTH
        )
        a, b = a + b, a - b
        staged, filters = staged + 2 * pitch, filters + 2 * each
        a = _accumulate(a, staged, pixels, filters, weights, taps, plane, 1, pitch, run, width, DEPTH)
        b = _accumulate(b, staged + pitch, pixels, filters + each, weights, taps, plane, 1, pitch, run, width, DEPTH)
        y = top + 2 * y
    else:
        filters += phase * taps * size * run * width
        a = _accumulate(zeros, staged, pixels, filters, weights, taps, plane, size, pitch, run, width, DEPTH)
        y = top + (y << zoom) + phase // 2

    x, unit = left + (x << zoom) + phase % 2, 1.0
    if out.dtype.element_ty == tl.float32:
        unit = units(peak, growth)[0] * units(filter_peak, 1.0)[0]
    bias = tl.load(biases + output, mask=output < outputs, other=0.0).to(tl.float32)
    target = out + ((frame * height + y) * breadth + x)[:, None] * outputs + output[None, :]
    kept = (index < rows * across)[:, None] & (output < outputs)[None, :]
    _finish(a * unit, bias, target, kept, add)
    if PAIRED:
        _finish(b * unit, bias, target + breadth * outputs, kept & (y + 1 < height)[:, None], add)
