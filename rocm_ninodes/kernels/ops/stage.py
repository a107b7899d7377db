"""Frames in 16 bits for `staged_conv`: norm, SiLU and padding, once for each pixel."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from ..operation import (
    AlignedInt,
    Calls,
    Draw,
    Float,
    Floats,
    Grid,
    Int,
    Operands,
    Operation,
    Setting,
    StridedStored,
    Value,
    Variant,
    Work,
    cdiv,
    constexpr,
    source,
)
from ..pieces import (
    DEPTH,
    SIXTEEN_BITS,
    TRIAL_DEPTH,
    activated,
    frames,
    peaks,
    reached,
    unit_for,
    units,
    window_of,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def _line(
    x: Value,
    factors: Value,
    y: Value,
    column: Value,
    channel: Value,
    scale: Value,
    shift: Value,
    mode: Value,
    height: Value,
    width: Value,
    channels: Value,
    pixel_stride: Value,
    edge: Value,
) -> Value:
    """`[columns, channels]` of one row, activated and padded."""
    y = reached(y, height, edge)
    inside = (column >= 0) & (column < width) & (y >= 0) & (y < height)
    pixel = y.to(tl.int64) * width + column
    wanted = inside[:, None] & (channel < channels)[None, :]
    values = tl.load(x + pixel[:, None] * pixel_stride + channel[None, :], wanted, 0.0)
    return activated(values, factors, pixel, inside, scale, shift, mode)


@source
def stage(
    x: StridedStored,
    factors: Floats,
    scales: Floats,
    shifts: Floats,
    peak: Floats,
    staged: Operands,
    growth: Float,
    mode: Int,
    edge: Int,
    height: Int,
    width: Int,
    channels: AlignedInt,
    pixel_stride: AlignedInt,
    top: Int,
    left: Int,
    groups: Int,
    columns: Int,
    depth: AlignedInt,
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
    x, factors = x + frame * height * width * pixel_stride, factors + frame * height * width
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
            d2 = (
                _line(x, factors, y, column, channel, scale, shift, mode, height, width, channels, pixel_stride, edge)
                * inverse
            )
            d3 = (
                _line(
                    x, factors, y + 1, column, channel, scale, shift, mode, height, width, channels, pixel_stride, edge
                )
                * inverse
            )
            if group >= first:
                tl.store(target, (d1 + d2).to(staged.dtype.element_ty), kept)
                tl.store(target + pitch, (d2 - d1).to(staged.dtype.element_ty), kept)
                tl.store(target + 2 * pitch, (d0 - d2).to(staged.dtype.element_ty), kept)
                tl.store(target + 3 * pitch, (d3 - d1).to(staged.dtype.element_ty), kept)
                target += 4 * pitch
            d0, d1 = d2, d3
    else:
        for group in range(first, last):
            values = _line(
                x,
                factors,
                top + group,
                column,
                channel,
                scale,
                shift,
                mode,
                height,
                width,
                channels,
                pixel_stride,
                edge,
            )
            tl.store(target, (values * inverse).to(staged.dtype.element_ty), kept)
            target += pitch


def reference(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    peak: Tensor,
    staged: Tensor,
    growth: float,
    mode: int,
    edge: int,
    channels: int,
    top: int,
    left: int,
    groups: int,
    columns: int,
    depth: int,
    PAIRED: int,
    **others: object,
) -> None:
    """The frames of `x` from (top, left), activated and padded, into `staged`: `[T, lines, columns, depth]`.

    A group is one row. If PAIRED it is the four lines from which F(2, 3) makes two rows, in the order of their use.
    """
    for index, (frame, out) in enumerate(zip(x, staged, strict=True)):
        own, rows = factors[index] if mode > 1 else factors, 2 * groups + 2 if PAIRED else groups
        window = window_of(frame, own, scales, shifts, mode, top, left, rows, columns, edge) / unit_for(x, peak, growth)
        if PAIRED:
            d0, d1, d2, d3 = window.unfold(0, 4, 2).unbind(3)
            window = torch.stack([d1 + d2, d2 - d1, d0 - d2, d3 - d1], 1).flatten(0, 1)
        out.copy_(functional.pad(window, (0, depth - channels)))


def trials(variant: Variant, draw: Draw) -> Calls:
    """Windows over the edges and inside, of which one is longer than a strip."""
    for frame, (origin, groups, columns) in zip(frames(draw, 2), ((-1, 14, 15), (5, 3, 9), (-1, 33, 5)), strict=True):
        staged = (2, groups * (4 if variant.constants["PAIRED"] else 1), columns, TRIAL_DEPTH)
        sizes = {
            "growth": 9.0,
            "top": origin,
            "left": origin,
            "groups": groups,
            "columns": columns,
            "depth": TRIAL_DEPTH,
        }
        yield {**frame, **draw(staged=staged), **peaks(draw, "peak"), **sizes}


def _grid(k: Any) -> Grid:
    return cdiv(k.columns, k.PIXELS) * (k.depth // k.DEPTH), cdiv(k.groups, k.STRIP), len(k.x)


def _work(k: Any) -> Work:
    values = len(k.x) * k.columns * k.channels * (2 * k.groups + 2 if k.PAIRED else k.groups)
    return Work(values * k.x.itemsize + k.staged.nbytes, 12 * values)


_SETTINGS = [Setting(dtype, (paired, 32, DEPTH, 32), 4) for dtype, paired in SIXTEEN_BITS]
OPERATION = Operation(stage, reference, _SETTINGS, _grid, _work, trials)
