"""Products of fp32 matrices on the 16-bit matrix units. `device/halves.py` gives the arithmetic."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...device.halves import Peak, unit_of
from ...policy import MIXED
from ..operation import (
    AlignedFloats,
    AlignedInt,
    Calls,
    Draw,
    Float,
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
    padded,
    source,
)
from ..pieces import (
    TRIAL_CHANNELS,
    TRIAL_OUTPUTS,
    peaks,
    units,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def matmul(
    a: StridedFloats,
    b: AlignedFloats,
    a_peak: Floats,
    b_peak: Floats,
    out: StridedFloats,
    growth: Float,
    rows: Int,
    outputs: AlignedInt,
    channels: AlignedInt,
    taps: Int,
    a_row: AlignedInt,
    a_group: AlignedInt,
    a_frame: AlignedInt,
    out_row: AlignedInt,
    out_group: AlignedInt,
    SPLIT: constexpr,
    ROWS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One program takes ROWS rows and OUTPUTS columns. The grid's second axis is the group."""
    parts, group, within = tl.cdiv(outputs, OUTPUTS), tl.program_id(1).to(tl.int64), tl.arange(0, DEPTH)
    row = tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(0) % parts * OUTPUTS + tl.arange(0, OUTPUTS)
    a_unit, a_inverse = units(a_peak, growth)
    b_unit, b_inverse = units(b_peak, 1.0)
    a += group * a_group + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * a_row + within[None, :]
    b += ((group * outputs + tl.minimum(output, outputs - 1)) * taps * channels)[None, :] + within[:, None]

    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for _ in range(taps):
        for start in range(0, channels, DEPTH):
            deep = within < channels - start
            x = tl.load(a + start, deep[None, :], 0.0) * a_inverse
            w = tl.load(b + start, deep[:, None], 0.0) * b_inverse
            x_high, w_high = x.to(tl.float16), w.to(tl.float16)
            if SPLIT:
                total = tl.dot((x - x_high.to(tl.float32)).to(tl.float16), w_high, total)
                total = tl.dot(x_high, (w - w_high.to(tl.float32)).to(tl.float16), total)
            total = tl.dot(x_high, w_high, total)
        a += a_frame
        b += channels

    target = out + group * out_group + row.to(tl.int64)[:, None] * out_row + output[None, :]
    tl.store(target, total * a_unit * b_unit, (row < rows)[:, None] & (output < outputs)[None, :])


def reference(
    a: Tensor,
    b: Tensor,
    a_peak: Tensor,
    b_peak: Tensor,
    out: Tensor,
    growth: float,
    rows: int,
    outputs: int,
    channels: int,
    taps: int,
    a_row: int,
    a_group: int,
    a_frame: int,
    out_row: int,
    out_group: int,
    SPLIT: int,
    **others: object,
) -> None:
    """`out[row, group] = sum over taps of a[tap, row, group] @ b[group, :, tap]'`, with `a` and `out` strided."""
    groups = len(b)
    values = a.as_strided((taps, rows, groups, channels), (a_frame, a_row, a_group, 1))
    operands = []
    for operand, unit in ((values, unit_of(Peak(a_peak, growth))), (b, unit_of(Peak(b_peak)))):
        high = (operand / unit).half().float()
        operands.append((high + (operand / unit - high).half() if SPLIT else high) * unit)
    target = out.as_strided((rows, groups, outputs), (out_row, out_group, 1))
    target.copy_(torch.einsum("tngc,gktc->ngk", *operands))


def trials(variant: Variant, draw: Draw) -> Calls:
    """Ragged rows with gaps between them, then groups and taps."""
    for rows, groups, taps in ((131, 1, 1), (5, 2, 3)):
        a_row, out_row = groups * TRIAL_CHANNELS + 16, groups * TRIAL_OUTPUTS + 16
        tensors = draw(a=(taps, rows, a_row), b=(groups, TRIAL_OUTPUTS, taps, TRIAL_CHANNELS), out=(rows, out_row))
        sizes = {"growth": 3.0, "rows": rows, "outputs": TRIAL_OUTPUTS, "channels": TRIAL_CHANNELS, "taps": taps}
        steps = {
            "a_row": a_row,
            "a_group": TRIAL_CHANNELS,
            "a_frame": rows * a_row,
            "out_row": out_row,
            "out_group": TRIAL_OUTPUTS,
        }
        yield {**tensors, **peaks(draw, "a_peak", "b_peak"), **sizes, **steps}


def _grid(k: Any) -> Grid:
    return cdiv(k.rows, k.ROWS) * cdiv(k.outputs, k.OUTPUTS), len(k.b), 1


def _work(k: Any) -> Work:
    read = k.rows + (k.taps - 1) * k.a_frame // k.a_row
    moved = k.b.nbytes + 4 * len(k.b) * (read * k.channels + k.rows * k.outputs)
    tiles = len(k.b) * padded(k.rows, k.ROWS) * padded(k.outputs, k.OUTPUTS)
    return Work(moved, 2 * tiles * k.channels * k.taps * (3 if k.SPLIT else 1), 2)


_SETTINGS = [
    Setting("fp32", (1, 128, 128, 16), 8),
    Setting("fp32", (1, 256, 32, 16), 4),
    Setting(MIXED, (0, 128, 128, 16), 8),
]
OPERATION = Operation(matmul, reference, _SETTINGS, _grid, _work, trials, lanes="OUTPUTS")
