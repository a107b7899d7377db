# mypy: ignore-errors
"""Products of fp32 matrices on the 16-bit matrix units. `vae/halves.py` gives the arithmetic."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .pieces import units


@triton.jit
def matmul(
    a: tensor,
    b: tensor,
    a_peak: tensor,
    b_peak: tensor,
    out: tensor,
    growth: tensor,
    rows: tensor,
    outputs: tensor,
    channels: tensor,
    taps: tensor,
    a_row: tensor,
    a_group: tensor,
    a_frame: tensor,
    out_row: tensor,
    out_group: tensor,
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
