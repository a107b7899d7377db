"""An implicit GEMM on the 16-bit matrix units, with no unfolded buffer.

One kernel *stages* a block: it applies norm, SiLU and padding once for each pixel, and writes 16 bits. The second
kernel then only loads and multiplies. In `mixed`, rows can be *paired*: Winograd F(2, 3) down the picture makes two
rows from four lines of products in place of six, for a fifth more error.
"""

import math
from functools import partial

import numpy as np
import torch

from ...device.constants import on_device
from ...device.halves import Peak, peak_of
from ...kernels.pieces import DEPTH
from ...tuning.candidates import in_each_tiling
from ..context import Context
from ..objections import no_kernels, other_precision
from .description import Block, Conv, Convolution, Layer
from .direct import folding
from .reading import input_peak, sources, unreadable

REACH = 3
"""A staged value takes about a third of the memory that a transformed one does, so blocks are this much larger."""
_PAIRING = np.array([[0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [1, 0, 0], [0, 0, 1]])


def fused_direct(context: Context, layer: Layer, paired: bool = False, rank: int = 0) -> Block:
    """Two launches for each block of a picture, in the tile settings of that rank."""
    assert context.kernels
    conv, kernels, (count, height, breadth, _) = layer.conv, context.kernels, layer.out.shape
    stage = kernels.ranked("stage", context.precision, PAIRED=paired)[0]
    multiply = kernels.ranked("staged_conv", context.precision, conv.outputs, PAIRED=paired)[rank]
    zoom, stride = int(conv.scale == 2), 2 if conv.scale < 1 else 1
    depth, width = _rounded_up(conv.inputs, DEPTH), _rounded_up(conv.outputs, multiply.constants["OUTPUTS"])
    sizes = {"taps": conv.taps, "outputs": conv.outputs, "depth": depth, "width": width}

    weight, matrix = conv.weight.contiguous(), on_device(context.device, _filter_matrix, paired, zoom)
    passes, positions, _ = matrix.shape
    peak = filter_peak = Peak(matrix)  # 16-bit operands are taken as they are, and no peak is read
    if context.mixed:
        peak, filter_peak = input_peak(layer), peak_of(weight)
    new = partial(weight.new_empty, dtype=torch.float16 if context.mixed else context.dtype)
    filters = new((passes, conv.taps, positions, depth // DEPTH, width, DEPTH))
    packing = {"weight": weight, "matrix": matrix.flatten(0, 1), "peak": filter_peak.value, "packed": filters}
    pack = kernels.ranked("pack_filters", context.precision)[0]
    kernels.run(pack, **packing, **sizes, channels=conv.inputs, passes=passes, positions=positions)

    clips, scaling = sources(layer), {"peak": peak.value, "growth": peak.growth}
    operands = {"filters": filters, "biases": conv.bias.contiguous(), "filter_peak": filter_peak.value, **scaling}
    result = {"out": layer.out, "height": height, "breadth": breadth, "add": int(layer.add)}

    def block(top: int, left: int, rows: int, columns: int) -> None:
        y, x = int(top * conv.scale), int(left * conv.scale)
        rows, across = min(rows // stride, height - y >> zoom), min(columns // stride, breadth - x >> zoom)
        if min(rows, across) < 1:  # a stride of 2 has nothing to make of an odd last pixel
            return
        rows = math.ceil(rows / 2) if paired else rows
        groups, columns = rows if paired else (rows - 1) * stride + 3, (across - 1) * stride + 3
        staged, done = new((count + conv.taps - 1, groups * 4 if paired else groups, columns, depth)), 0
        window = {"top": top + stride - 2, "left": left + stride - 2, "groups": groups, "columns": columns}
        for clip in clips:
            part = staged[done : done + (len(clip["x"]) if clip else 1)]
            done += len(part)
            if clip is None:
                part.zero_()
            else:
                kernels.run(stage, staged=part, depth=depth, **clip, **window, **scaling)
        places = {"top": y, "left": x, "rows": rows, "across": across, "zoom": zoom, "stride": stride}
        kernels.run(
            multiply, staged=staged, lines=staged.shape[1], columns=columns, **operands, **result, **places, **sizes
        )

    return block


def _filter_matrix(paired: bool, zoom: int) -> np.ndarray:
    """`[passes, positions, 9]`: how each pass's filter follows from a 3x3 one."""
    if zoom:
        return folding()
    return np.kron(_PAIRING, np.eye(3)).reshape(4, 3, 9) if paired else np.eye(9)[None]


def _rounded_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def _objection(mixed: bool, paired: bool, rank: int, context: Context, conv: Conv) -> str | None:
    if paired and conv.scale != 1:
        return "it does not resample"
    if not mixed and context.dtype == torch.float32:
        return "it needs precision bf16 or fp16"
    return (
        (other_precision(context, mixed=True) if mixed else None)
        or unreadable(conv)
        or no_kernels(context, context.precision, "pack_filters")
        or no_kernels(context, context.precision, "stage", "staged_conv", rank=rank, PAIRED=paired)
    )


def _tiled(name: str, rank: int, *, mixed: bool, paired: bool = False) -> Convolution:
    run, objection = partial(fused_direct, paired=paired, rank=rank), partial(_objection, mixed, paired, rank)
    return Convolution(name, run, "direct", objection, coarse=mixed, kernel=True, reach=REACH)


CANDIDATES = [
    *in_each_tiling(2, partial(_tiled, "fused-direct", mixed=False)),
    *in_each_tiling(2, partial(_tiled, "fused-paired", mixed=True, paired=True)),
    *in_each_tiling(2, partial(_tiled, "fused-half", mixed=True)),
]
