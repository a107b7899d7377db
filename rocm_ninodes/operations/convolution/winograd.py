"""Winograd F(6, 3): a 6x6 patch of outputs from 64 products for each channel pair, in place of 324.

With d an 8x8 patch of inputs and g a 3x3 filter, the outputs are A [(G g G') * (B d B')] A'. Every transform is
a GEMM, one for the rows and one for the columns. The rounding error is small enough in fp32 only.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...device.constants import on_device
from ..context import Context
from ..cpu.onednn import has_onednn, is_wide
from ..gemm import Shape, choose_backend
from ..objections import other_precision
from ..products import Backend, Product, blas
from .description import STEP, Block, Conv, Convolution, Kernel, Layer, too_narrow
from .gathering import gathered

_POINTS = (1.0, -1.0, 0.0, 2.0, -2.0, 0.5, -0.5)  # and infinity


@cache
def transforms(upsample: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """B `[points, inputs]`, G `[points, 3]` and A `[6, points]`."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    b, g, a = np.linalg.inv(powers(8)).T, powers(3), powers(STEP).T
    # Rows of B with small dyadic entries are exact in fp32. G takes the factors, once for each layer.
    factors = np.array([np.prod([p - q for q in _POINTS if q != p]) for p in _POINTS] + [1.0])[:, None]
    b, g = (b * factors).round(8), g / factors
    if upsample:
        # Eight upsampled pixels are copies of five. Their transform is zero at the point -1, which drops out.
        b = b @ np.eye(5)[[0, 1, 1, 2, 2, 3, 3, 4]]
        used = b.any(axis=1)
        b, g, a = b[used], g[used], a[:, used]
    return b, g, a


def backend_for(context: Context, conv: Conv, pixels: int) -> Backend:
    """The fastest way to do the products of a layer with `pixels` outputs. A CPU races whole algorithms for that."""
    if context.device.type == "cpu" and context.kernels is None:
        return blas
    groups = len(transforms(conv.scale == 2)[0]) ** 2
    return choose_backend(context, pixels, Shape(groups, conv.outputs, conv.inputs, conv.taps), STEP**2)


def prepare_product(backend: Backend, context: Context, conv: Conv) -> Product:
    """The products with the layer's transformed filters. Columns are outermost, as in the transformed input."""
    both_ways = on_device(context.device, filter_transform, conv.scale == 2).to(context.dtype)
    filters = conv.weight.flatten(3).permute(3, 0, 2, 1)  # as the backends read them, which saves a copy
    transformed = context.buffers.get("filters", (len(both_ways), *filters.shape[1:]))
    torch.mm(both_ways, filters.reshape(9, -1), out=transformed.view(len(both_ways), -1))
    return backend(transformed.mT)


def winograd(product: Product, context: Context, conv: Conv) -> Kernel:
    """The kernel for a plain or an upsampling convolution."""
    b, a = (on_device(context.device, _transform, conv.scale == 2, index).to(context.dtype) for index in (0, 2))
    points, span = b.shape
    stride = int(STEP / conv.scale)
    c, k = conv.inputs, conv.outputs

    def apply(matrix: Tensor, values: Tensor, slot: str) -> Tensor:
        """`[n, m] @ [batch, m, width]`"""
        out = context.buffers.get(slot, (len(values), len(matrix), values.shape[2]))
        return torch.bmm(matrix.expand(len(values), -1, -1), values, out=out)

    def regroup(values: Tensor, slot: str) -> Tensor:
        return context.buffers.get(slot, values.shape).copy_(values)

    def kernel(block: Tensor) -> Tensor:
        frames, height, width, _ = block.shape
        down, across, count = (height - 2) // stride, (width - 2) // stride, frames - conv.taps + 1

        rows = context.buffers.get("pong", (frames, down, points, width * c))
        for frame, out in zip(block.flatten(2), rows, strict=True):
            torch.bmm(b.expand(down, -1, -1), frame.unfold(0, span, stride).transpose(1, 2), out=out)
        tiles = regroup(rows.view(-1, points, width, c).unfold(2, span, stride).permute(0, 2, 4, 1, 3), "ping")
        v = apply(b, tiles.view(-1, span, points * c), "pong").view(frames, down * across, points**2, c)

        m = product(v, context.buffers.get("ping", (count, down * across, points**2, k)))
        m[:, :, 0] += conv.bias  # the point 1 enters every output with weight 1

        columns = apply(a, m.reshape(-1, points, points * k), "pong")
        strips = regroup(columns.view(-1, across * STEP, points, k).transpose(1, 2), "ping")
        return apply(a, strips.flatten(2), "pong").view(count, down * STEP, across * STEP, k)

    return kernel


def no_winograd(context: Context, conv: Conv) -> str | None:
    """Why it cannot run a layer."""
    if context.tiling.lean:
        return "memory is short"
    return "it has a stride" if conv.scale < 1 else too_narrow(conv) or other_precision(context, mixed=False)


def _on_best_backend(context: Context, layer: Layer) -> Block:
    backend = backend_for(context, layer.conv, layer.out.numel() // layer.conv.outputs)
    return gathered(
        lambda context, conv: winograd(prepare_product(backend, context, conv), context, conv), context, layer
    )


def _no_blas(context: Context, conv: Conv) -> str | None:
    wide = is_wide(conv.weight) and context.kernels is None and has_onednn(context.device, context.dtype)
    return no_winograd(context, conv) or ("oneDNN is faster on the blocks of so wide a layer" if wide else None)


def _transform(upsample: bool, index: int) -> np.ndarray:
    return transforms(upsample)[index]


def filter_transform(upsample: bool) -> np.ndarray:
    """`[points**2, 9]`: G on both sides of a filter."""
    g = transforms(upsample)[1]
    return np.asarray(np.einsum("qx,py->qpyx", g, g)).reshape(-1, 9)


CANDIDATES = [Convolution("winograd", _on_best_backend, "direct", _no_blas)]
