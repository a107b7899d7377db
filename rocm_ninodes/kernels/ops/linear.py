"""Linear layers on the matrix units, with fp32 sums, on operands as torch stores them.

Programs start in *bands*: `band` tiles down, then the next column of tiles. So a band's rows stay in the cache, and
memory gives the weight once for each band. With a `stagger`, each column of tiles starts that many chunks further along
the inputs, so that rows which collide in the caches are not read at one offset. A row's result does not depend on
where the row lies.

No tensor of a launch may span 2 GB. The compiler then addresses them with one register in place of two.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..operation import (
    SMALL_TENSORS,
    AlignedInt,
    Calls,
    Draw,
    Floats,
    Grid,
    Int,
    Operands,
    Operation,
    Setting,
    StridedOperands,
    Value,
    Variant,
    Words,
    Work,
    cdiv,
    constexpr,
    padded,
    source,
)
from ..pieces import product, rounded, widened
from .pack_keys import PRECISIONS

if TYPE_CHECKING:
    import triton.language as tl

WIDE, TALL, THIN = (128, 256, 32), (256, 128, 32), (16, 64, 128)
"""A tile's rows and outputs, and the inputs of one chunk. A layer's inputs are whole chunks."""


@source
def _halves(pairs: Value, x: Value) -> Value:
    """The low and the high fp16 value of each word, in the dtype of `x`. It holds their four bits exactly."""
    values = tl.join(pairs, pairs >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    if x.dtype.element_ty == tl.bfloat16:
        values = (values.to(tl.float32).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values


@source
def _from_fp8(stored: Value, x: Value) -> Value:
    """`[outputs, words]` of four e4m3 bytes each -> `[inputs, outputs]` of their values over 256.

    A byte's exponent and mantissa fit those of fp16 as they are. NaN, which is seven ones, gets an eighth.
    """
    words = stored.to(tl.uint32, bitcast=True)
    sizes = words & 0x7F7F7F7F
    sizes |= (sizes + 0x01010101) & 0x80808080
    even = (sizes & 0x00FF00FF) << 7 | (words << 8) & 0x80008000
    odd = (sizes >> 1) & 0x7F807F80 | words & 0x80008000
    values = tl.join(_halves(even, x), _halves(odd, x))
    return tl.trans(tl.reshape(values, (words.shape[0], 4 * words.shape[1])))


@source
def _outputs(outputs: Value, OUTPUTS: constexpr) -> Value:
    """The output in each column of a tile. A lane holds every other column, and so eight outputs that lie together."""
    column = tl.arange(0, OUTPUTS)
    within = column // 16 * 16 + column % 2 * 8 + column % 16 // 2
    return tl.minimum(tl.program_id(1) * OUTPUTS + within, outputs - 1)


@source
def _sums(x: Value, weight: Value, row: Value, output: Value, inputs: Value, stagger: Value, DEPTH: constexpr) -> Value:
    within = tl.arange(0, DEPTH)
    chunks = inputs // DEPTH
    first = tl.program_id(1) * stagger % chunks
    total = tl.zeros((row.shape[0], output.shape[0]), tl.float32)
    for count in range(first, first + chunks):
        chunk = tl.where(count < chunks, count, count - chunks)
        values = tl.load(x + chunk * DEPTH + (row[:, None] * inputs + within[None, :]))
        if weight.dtype.element_ty == tl.int32:
            words = output[:, None] * (chunks * (DEPTH // 4)) + tl.arange(0, DEPTH // 4)[None, :]
            weights = _from_fp8(tl.load(weight + chunk * (DEPTH // 4) + words), x)
        else:
            weights = tl.load(weight + chunk * DEPTH + (output[None, :] * inputs + within[:, None]))
        total = product(values, weights, total)
    return total


@source
def _finish(
    total: Value, bias: Value, out: Value, top: Value, rows: Value, outputs: Value, out_row: Value, has_bias: Value
) -> None:
    row = top + tl.arange(0, total.shape[0])
    output = tl.program_id(1) * total.shape[1] + tl.arange(0, total.shape[1])
    pairs = tl.reshape(total, (total.shape[0], total.shape[1] // 16, 8, 2))
    total = tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), total.shape)
    total += widened(tl.load(bias + output, (output < outputs) & (has_bias != 0), 0.0))[None, :]
    inside = (row < rows)[:, None] & (output < outputs)[None, :]
    tl.store(out + row[:, None] * out_row + output[None, :], rounded(total, out), inside)


@source
def linear(
    x: Operands,
    weight: Operands,
    bias: Operands,
    out: StridedOperands,
    rows: Int,
    outputs: AlignedInt,
    inputs: AlignedInt,
    out_row: AlignedInt,
    has_bias: Int,
    band: Int,
    stagger: Int,
    ROWS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One program takes ROWS rows and OUTPUTS outputs. Beyond an edge it reads the last row again."""
    top = (tl.program_id(2) * band + tl.program_id(0)) * ROWS
    if top >= rows:
        return
    row = tl.minimum(top + tl.arange(0, ROWS), rows - 1)
    output = _outputs(outputs, OUTPUTS)
    _finish(_sums(x, weight, row, output, inputs, stagger, DEPTH), bias, out, top, rows, outputs, out_row, has_bias)


@source
def fp8_linear(
    x: Operands,
    weight: Words,
    bias: Operands,
    out: StridedOperands,
    scale: Floats,
    rows: Int,
    outputs: AlignedInt,
    inputs: AlignedInt,
    out_row: AlignedInt,
    has_bias: Int,
    band: Int,
    stagger: Int,
    ROWS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """The same for a weight that is e4m3 bytes times one scale. Its rows are one band."""
    top = tl.program_id(0) * ROWS
    row = tl.minimum(top + tl.arange(0, ROWS), rows - 1)
    output = _outputs(outputs, OUTPUTS)
    total = _sums(x, weight, row, output, inputs, stagger, DEPTH) * (tl.load(scale) * 256.0)
    _finish(total, bias, out, top, rows, outputs, out_row, has_bias)


def reference(
    x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, has_bias: int, scale: Tensor | None = None, **others: object
) -> None:
    """`out = x @ weight' + bias`, rounded once."""
    values = weight.float() if scale is None else weight.view(torch.float8_e4m3fn).float() * scale
    result = x.float() @ values.T
    out.copy_(result + bias if has_bias else result)


def trials(variant: Variant, draw: Draw) -> Calls:
    """Ragged rows and outputs in two tiles each, with a bias. Then one row of one chunk."""
    height, width, depth = variant.constants.values()
    for rows, outputs, inputs, has_bias in ((height + 3, width + 16, 3 * depth, 1), (1, 16, depth, 0)):
        given = draw(x=(rows, inputs), bias=(outputs,), out=(rows, outputs + 16))
        if variant.operation is FP8_OPERATION:
            values = (draw(x=(outputs, inputs))["x"].float().cpu() ** 5).clamp(-448, 448)  # subnormal ones too
            given |= draw(scale=()) | {"weight": values.to(torch.float8_e4m3fn).view(torch.int32).to(given["x"].device)}
        else:
            given |= draw(weight=(outputs, inputs))
        sizes = {"rows": rows, "outputs": outputs, "inputs": inputs, "out_row": outputs + 16, "has_bias": has_bias}
        yield {**given, **sizes, "out": given["out"][:, :outputs], "band": 3, "stagger": 2}


def _grid(k: Any) -> Grid:
    down = cdiv(k.rows, k.ROWS)
    return min(k.band, down), cdiv(k.outputs, k.OUTPUTS), cdiv(down, k.band)


def _work(k: Any) -> Work:
    moved = k.x.nbytes + k.weight.nbytes + k.rows * k.outputs * k.out.itemsize
    return Work(moved, 2 * padded(k.rows, k.ROWS) * padded(k.outputs, k.OUTPUTS) * k.inputs, 2)


_EARLY_LOADS = (SMALL_TENSORS, ("waves_per_eu", 6), ("llvm_fn_attrs", "amdgpu-sched-strategy=max-ilp"))
"""The next chunk's loads are issued before this one's first product, in registers that let three workgroups fit."""
_LARGE = [Setting(dtype, tile, 8, 2, _EARLY_LOADS) for dtype in PRECISIONS for tile in (WIDE, TALL)]
_THIN = [Setting(dtype, THIN, 4, 2, (SMALL_TENSORS,)) for dtype in PRECISIONS]
OPERATION = Operation(linear, reference, [*_LARGE, *_THIN], _grid, _work, trials)
FP8_OPERATION = Operation(fp8_linear, reference, _THIN, _grid, _work, trials)
