"""A convolution on the 16-bit matrix units. Its operands are laid out first, so that its loop only multiplies.

fp32 operands are divided by their units on the way to fp16, and the sums are multiplied by them again.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional

from ..operation import (
    AlignedInt,
    AlignedStored,
    Calls,
    Draw,
    Float,
    Floats,
    Grid,
    Int,
    Operands,
    Operation,
    Setting,
    Stored,
    Value,
    Variant,
    Work,
    cdiv,
    constexpr,
    padded,
    source,
)
from ..pieces import (
    DEPTH,
    SIXTEEN_BITS,
    TRIAL_DEPTH,
    TRIAL_OUTPUTS,
    peaks,
    store,
    unit_for,
    units,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def _accumulate(
    total: Value,
    staged: Value,
    pixels: Value,
    filters: Value,
    outputs: Value,
    taps: Value,
    plane: Value,
    lines: Value,
    pitch: Value,
    run: Value,
    width: Value,
    DEPTH: constexpr,
) -> Value:
    """Add `taps * lines` stretches of `run` values, which lie in a row in memory, times their filters."""
    for stretch in range(taps * lines):
        source = staged + stretch // lines * plane + stretch % lines * pitch
        for start in range(0, run, DEPTH):
            total = tl.dot(tl.load(source + start + pixels), tl.load(filters + outputs), total)
            filters += width * DEPTH
    return total


@source
def _finish(total: Value, bias: Value, target: Value, kept: Value, add: Value) -> None:
    total += bias[None, :] + tl.load(target, kept & (add > 0), 0.0).to(tl.float32)
    tl.store(target, total.to(target.dtype.element_ty), kept)


@source
def staged_conv(
    staged: Operands,
    filters: Operands,
    biases: Stored,
    peak: Floats,
    filter_peak: Floats,
    out: AlignedStored,
    growth: Float,
    add: Int,
    taps: Int,
    lines: Int,
    columns: Int,
    depth: AlignedInt,
    width: AlignedInt,
    zoom: Int,
    stride: Int,
    height: Int,
    breadth: Int,
    outputs: AlignedInt,
    top: Int,
    left: Int,
    rows: Int,
    across: Int,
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


def reference(
    staged: Tensor,
    filters: Tensor,
    biases: Tensor,
    peak: Tensor,
    filter_peak: Tensor,
    out: Tensor,
    growth: float,
    add: int,
    taps: int,
    depth: int,
    width: int,
    zoom: int,
    stride: int,
    outputs: int,
    top: int,
    left: int,
    rows: int,
    across: int,
    PAIRED: int,
    **others: object,
) -> None:
    """`rows` by `across` places of `staged`, `stride` apart, into `out` from (top, left): `[T, height, breadth, K]`.

    A place gives one pixel; with `zoom` 1 the 2x2 pixels of an upsampling; if PAIRED two pixels, one above the other.
    """
    size, clip = 3 - zoom, staged.float().permute(3, 0, 1, 2)[None]
    weights = filters.float().permute(0, 4, 3, 5, 1, 2).reshape(len(filters), width, depth, taps, -1, size)

    def convolved(index: int, part: Tensor, down: int) -> Tensor:
        result = functional.conv3d(part, weights[index, :outputs], stride=(1, down, stride))
        return result[0, :, :, :rows, :across].movedim(0, 3) * unit_for(out, peak, growth) * unit_for(out, filter_peak)

    target = out[:, top:, left:]
    if PAIRED:
        m1, m2, m0, m3 = (convolved(index, clip[:, :, :, index:], 4) for index in range(4))
        store(m1 + m2 + m0 + biases, target[:, ::2], add)
        store(m1 - m2 + m3 + biases, target[:, 1::2], add)
        return
    for phase in range(len(filters)):
        y, x = divmod(phase, 2)
        store(convolved(phase, clip[..., y:, x:], stride) + biases, target[:, y :: 1 + zoom, x :: 1 + zoom], add)


def trials(variant: Variant, draw: Draw) -> Calls:
    """Taps in time, a long row, an upsampling and a stride."""
    paired, block = variant.constants["PAIRED"], variant.constants["OUTPUTS"]
    width = -(-TRIAL_OUTPUTS // block) * block
    for taps, zoom, stride, rows, across in ((2, 0, 1, 5, 3), (1, 0, 1, 4, 17), (1, 1, 1, 3, 4), (1, 0, 2, 3, 4)):
        if paired and (zoom or stride > 1):
            continue
        lines, columns = 4 * rows if paired else stride * rows + 2, stride * across + 2
        passes, positions = (4, 3) if paired else (4, 4) if zoom else (1, 9)
        height, breadth = 1 + (rows << zoom + paired), 3 + (across << zoom)  # a last pair reaches past the edge
        tensors = draw(
            staged=(2 * taps - 1, lines, columns, TRIAL_DEPTH),
            filters=(passes, taps, positions, TRIAL_DEPTH // DEPTH, width, DEPTH),
            biases=(TRIAL_OUTPUTS,),
            out=(taps, height, breadth, TRIAL_OUTPUTS),
        )
        bounds = {name: 100 * value for name, value in peaks(draw, "peak", "filter_peak").items()}
        given = {"growth": 3.0, "taps": taps, "lines": lines, "columns": columns, "depth": TRIAL_DEPTH, "width": width}
        target = {"height": height, "breadth": breadth, "outputs": TRIAL_OUTPUTS, "top": paired + 1, "left": 2}
        sizes = {"add": taps - 1, "zoom": zoom, "stride": stride, "rows": rows, "across": across}
        yield {**tensors, **bounds, **given, **target, **sizes}


def _grid(k: Any) -> Grid:
    return cdiv(k.rows * k.across, k.PIXELS) * (k.width // k.OUTPUTS), 4**k.zoom, len(k.out)


def _work(k: Any) -> Work:
    written = len(k.out) * k.rows * k.across * 4**k.zoom * (1 + k.PAIRED) * k.outputs * k.out.itemsize
    flops = 2 * len(k.out) * padded(k.rows * k.across, k.PIXELS) * k.filters.numel()
    return Work(k.staged.nbytes + k.filters.nbytes + written * (1 + k.add), flops, 2)


_SETTINGS = [
    Setting(dtype, (paired, pixels, outputs, DEPTH), warps, stages=2)
    for dtype, paired in SIXTEEN_BITS
    for pixels, outputs, warps in ((64, 128, 8), (128, 32, 4))
]
OPERATION = Operation(staged_conv, reference, _SETTINGS, _grid, _work, trials, lanes="OUTPUTS")
