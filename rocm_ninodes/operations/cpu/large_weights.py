"""A layer whose weights outweigh its picture, as the first ones of a video decoder do, on a CPU.

The other algorithms copy and transform all filters before they start, which costs such a layer more than its
products. These read the weights once, where they lie. A race cannot choose them, as it takes every cost to be
preparation or to grow with the picture, so the layer's sizes do.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...device.constants import on_device
from ..context import Context, Cost
from ..convolution.description import STEP, Conv, Kernel, Layer
from ..convolution.gathering import gathered
from ..convolution.winograd import transforms
from .onednn import grouped, has_onednn, onednn

LEAST_WEIGHTS = 1 << 22
FEW_PIXELS, MOST_TILES = 400, 160
"""Up to the first, transforming the filters costs more than it saves. Beyond the second, keeping them pays."""
_INPUTS, _OUTPUTS, _POINTS = 128, 64, 64
"""The transformed filters of this many channels stay in the cache."""


def applies(context: Context, layer: Layer) -> bool:
    """Whether `convolve` is the way for a layer."""
    conv, small = layer.conv, _tiles(layer) <= min(MOST_TILES, context.tiling.tile**2 // STEP**2)
    usual = (
        context.precision == "fp32"
        and context.algorithm is None
        and context.kernels is None
        and not context.tiling.lean
    )
    return usual and not context.on_gpu and conv.scale == 1 and conv.weight.numel() >= LEAST_WEIGHTS and small


def convolve(context: Context, layer: Layer) -> None:
    """The whole layer as one block."""
    conv, (count, height, width, _) = layer.conv, layer.out.shape
    pixels, rows, columns = count * height * width, *(math.ceil(edge / STEP) * STEP for edge in (height, width))
    few, flops = pixels <= FEW_PIXELS, 2 * conv.weight.numel() * pixels

    def work() -> None:
        context.tally.algorithms["unfolded" if few else "winograd-streamed"] += 1
        gathered(_unfolded if few else _streamed, context, layer, any_size=few)(0, 0, rows, columns)
        context.advance(flops)

    block = (count + conv.taps - 1) * (rows + 2) * (columns + 2) * conv.inputs
    unfolded = 2 * pixels * (conv.weight[0].numel() + conv.outputs)
    if conv.taps < 3:  # the taps that are left are copied together
        unfolded += conv.weight.numel()
    filters = _POINTS * conv.taps * _INPUTS * (_OUTPUTS + 2 * _tiles(layer))
    streamed = 4 * block + filters + 3 * _POINTS * _tiles(layer) * conv.outputs
    context.perform(work, Cost(flops, {"ping": block}, unfolded if few else streamed))


def _tiles(layer: Layer) -> int:
    count, height, width, _ = layer.out.shape
    return count * math.ceil(height / STEP) * math.ceil(width / STEP)


def _unfolded(context: Context, conv: Conv) -> Kernel:
    def kernel(block: Tensor) -> Tensor:
        windows = block.unfold(0, conv.taps, 1).unfold(1, 3, 1).unfold(2, 3, 1)
        rows, weight = windows.reshape(-1, conv.weight[0].numel()), conv.weight.flatten(1)
        if has_onednn(context.device, context.dtype):
            result = onednn(weight[None, :, :, None])(rows[None, :, None], rows[None, :, None])
        else:
            result = functional.linear(rows, weight)
        return result.view(*windows.shape[:3], -1).add_(conv.bias)

    return kernel


def _streamed(context: Context, conv: Conv) -> Kernel:
    """Winograd, with the filters transformed a piece at a time, just before they are used."""
    b, g, a = (on_device(context.device, _both_ways, index) for index in range(3))

    def kernel(block: Tensor) -> Tensor:
        tiles = block.unfold(1, STEP + 2, STEP).unfold(2, STEP + 2, STEP)
        v = (b @ tiles.reshape(-1, _POINTS).T).view(_POINTS, *tiles.shape[:4]).unfold(1, conv.taps, 1)
        sums = v.new_zeros(conv.outputs, _POINTS, math.prod(v.shape[1:4]))
        for values, weights in zip(v.split(_INPUTS, 4), conv.weight.split(_INPUTS, 1), strict=True):
            product = _with_values(context, values.reshape(_POINTS, sums.shape[2], -1))
            filters = v.new_empty(_OUTPUTS, _POINTS, values.shape[4] * conv.taps)
            for weight, target in zip(weights.split(_OUTPUTS), sums.split(_OUTPUTS), strict=True):
                piece = weight.reshape(len(weight), -1, 9).mT
                target += product(torch.bmm(g.expand(len(weight), -1, -1), piece, out=filters[: len(weight)]))
            context.checkpoint()
        result = (a @ sums).view(-1, STEP, STEP, *v.shape[1:4]).permute(3, 4, 1, 5, 2, 0)
        return result.reshape(v.shape[1], block.shape[1] - 2, block.shape[2] - 2, -1).add_(conv.bias)

    return kernel


def _with_values(context: Context, values: Tensor) -> Callable[[Tensor], Tensor]:
    """For values `[G, N, C]`, a function `[K, G, C] -> [K, G, N]`. oneDNN packs the values, and not the filters."""
    if not has_onednn(context.device, context.dtype):
        return partial(torch.einsum, "gnc,kgc->kgn", values)
    product = grouped(values.unsqueeze(3))
    return lambda filters: product(filters[None], filters[None])[0]


def _both_ways(index: int) -> np.ndarray:
    matrix = transforms(False)[index]
    return np.kron(matrix, matrix)
