"""The candidates that run only on a CPU."""

from functools import partial

import torch
from torch import Tensor

from ...device.constants import on_device
from ..context import Context
from ..convolution.description import Conv, Convolution, Kernel
from ..convolution.gathering import gathered
from ..convolution.winograd import filter_transform, no_winograd, prepare_product, winograd
from ..products import Product
from .onednn import grouped, has_onednn, is_wide, onednn

_PIECE = 8192


def _by_tap(context: Context, conv: Conv) -> Product:
    """oneDNN wants a matrix for each tap, which these products give with no copy of the weights."""
    both_ways = on_device(context.device, filter_transform, conv.scale == 2)
    taps = context.buffers.get("filters", (conv.taps, len(both_ways), conv.outputs * conv.inputs))
    for tap, out in zip(conv.weight.flatten(3).flatten(0, 1).unbind(1), taps, strict=True):
        for piece, target in zip(tap.split(_PIECE), out.split(_PIECE, 1), strict=True):
            torch.mm(both_ways, piece.T, out=target)
    matrices: Tensor = torch.unflatten(taps, 2, (conv.outputs, conv.inputs))
    return onednn(matrices.movedim(0, 3))


def _in_onednn(context: Context, conv: Conv) -> Kernel:
    return winograd(_by_tap(context, conv), context, conv)


def _in_groups(context: Context, conv: Conv) -> Kernel:
    return winograd(prepare_product(grouped, context, conv), context, conv)


def _no_onednn(context: Context, conv: Conv) -> str | None:
    return no_winograd(context, conv) or (None if has_onednn(context.device, context.dtype) else "it needs oneDNN")


def _no_packing(context: Context, conv: Conv) -> str | None:
    """A race reuses warm memory, and so does not show what a fresh copy of that size costs."""
    return _no_onednn(context, conv) or (
        "its packed filters would be a large second copy" if is_wide(conv.weight) else None
    )


CANDIDATES = [
    Convolution("winograd-onednn", partial(gathered, _in_onednn), "direct", _no_onednn),
    Convolution("winograd-grouped", partial(gathered, _in_groups), "direct", _no_packing),
]
