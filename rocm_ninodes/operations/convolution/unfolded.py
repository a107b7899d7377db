"""A convolution on the 16-bit matrix units without our kernels: a block's fp16 halves, unfolded, in torch's GEMM."""

from functools import partial

import torch
from torch import Tensor

from ...device import halves
from ...device.halves import peak_of, unit_of
from ...tuning.candidates import in_each_library
from ..context import Context
from ..objections import no_matrix_units
from .description import Conv, Convolution, Kernel, too_narrow
from .direct import folded, interleaved
from .gathering import gathered


def unfolded(split: bool, context: Context, conv: Conv) -> Kernel:
    """One GEMM for each frame, or in a split for each third of its rows, which bounds the unfolded buffer."""
    weight, bias = folded(conv)
    weight_unit, size, stride = unit_of(peak_of(weight)), weight.shape[3], 2 if conv.scale < 1 else 1
    filters = halves.operand(weight.permute(0, 2, 3, 4, 1), weight_unit, split=split, right=True).flatten(1)[None]

    def kernel(block: Tensor) -> Tensor:
        unit = unit_of(peak_of(block))
        values, unit = halves.operand(block, unit, split=split)[:, stride - 1 :, stride - 1 :], unit * weight_unit
        windows = values.unfold(0, conv.taps, 1).unfold(1, size, stride).unfold(2, size, stride).movedim(3, 6)
        result = block.new_empty(*windows.shape[:3], len(weight))
        for frame, out in zip(windows, result, strict=True):
            for rows, target in zip(*(tensor.chunk(conv.taps * (1 + split)) for tensor in (frame, out)), strict=True):
                sums = halves.product(rows.reshape(1, -1, filters.shape[2]), filters)
                torch.addcmul(bias, sums.view(target.shape), unit, out=target)
        return interleaved(context, result) if conv.scale == 2 else result

    return kernel


def _no_split(context: Context, conv: Conv) -> str | None:
    needless = "Winograd needs fewer products" if conv.scale >= 1 else None
    return no_matrix_units(context, mixed=False) or too_narrow(conv) or needless


def _no_half(context: Context, conv: Conv) -> str | None:
    return too_narrow(conv) or no_matrix_units(context, mixed=True)


CANDIDATES = [
    *in_each_library(Convolution("unfolded-split", partial(gathered, partial(unfolded, True)), "direct", _no_split)),
    *in_each_library(
        Convolution("unfolded-half", partial(gathered, partial(unfolded, False)), "direct", _no_half, coarse=True)
    ),
]
