"""Convolution algorithms whose kernels read the layer's input and write its output themselves.

Norm and SiLU happen as a value is read, and bias and residual as it is written, so no block is gathered.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.variants import ALIGNMENT, Variant
from .. import products
from ..workspace import Workspace
from .description import STEP, Block, Conv, Layer
from .winograd import prepare_product, transforms

_TRANSFORMS = ("winograd_input", "winograd_output")


def fused_candidates(ws: Workspace, conv: Conv) -> list[str]:
    """The fused algorithm that can run a layer, if there is one."""
    sizes = conv.inputs, conv.outputs
    if ws.kernels is None or conv.scale < 1 or any(size <= ALIGNMENT or size % ALIGNMENT for size in sizes):
        return []
    name, kernels = (
        ("fused-winograd", _TRANSFORMS) if ws.dtype == torch.float32 else ("fused-direct", ("implicit_conv",))
    )
    return [name] if all(ws.kernels.best(kernel, ws.dtype, conv.outputs) for kernel in kernels) else []


def fused_winograd(ws: Workspace, layer: Layer) -> Block:
    """Winograd with one kernel before the products and one after them."""
    conv, (count, height, width, _) = layer.conv, layer.x.shape
    b, _, a = (torch.tensor(matrix, dtype=torch.float32) for matrix in transforms(conv.scale == 2))
    (points, span), scale = b.shape, int(conv.scale)
    b, a = (
        functional.pad(matrix, (0, 8 - matrix.shape[1], 0, 8 - len(matrix))).contiguous().to(ws.device)
        for matrix in (b, a)
    )
    product, sources, bias = prepare_product(products.blas, ws, conv), _sources(layer), conv.bias.contiguous()
    read, write = (_variant(ws, *each) for each in zip(_TRANSFORMS, (conv.inputs, conv.outputs), strict=True))

    def block(top: int, left: int, rows: int, columns: int) -> None:
        across, tiles = columns * scale // STEP, rows * columns * scale**2 // STEP**2
        v = ws.buffer("pong", (len(sources), tiles, points**2, conv.inputs))
        for source, out in zip(sources, v, strict=True):
            if source is None:
                out.zero_()
                continue
            sizes = (height, width, conv.inputs, top, left, across, span, STEP // scale, points)
            _launch(ws, read, tiles, conv.inputs, *source[1], b, out, source[0], *sizes)
        m = product(v, ws.buffer("ping", (count, tiles, points**2, conv.outputs)))
        for frame, out in zip(m, layer.out, strict=True):
            place = (top * scale, left * scale, across, points)
            _launch(ws, write, tiles, conv.outputs, frame, a, bias, out, 1.0, int(layer.add), *out.shape, *place)

    return block


def fused_direct(ws: Workspace, layer: Layer) -> Block:
    """An implicit GEMM in 16 bits, with no unfolded buffer. A causal layer takes one launch for each frame it reads."""
    conv, (_, height, width, _) = layer.conv, layer.x.shape
    filters, sources, zoom = conv.weight.permute(2, 3, 4, 1, 0).contiguous(), _sources(layer), int(conv.scale == 2)
    biases = conv.bias.float().contiguous(), torch.zeros(conv.outputs, device=ws.device)
    variant = _variant(ws, "implicit_conv", conv.outputs)

    def block(top: int, left: int, rows: int, columns: int) -> None:
        area = min(rows, height - top) << zoom, min(columns, width - left) << zoom
        sizes = (height, width, conv.inputs, conv.outputs, top << zoom, left << zoom, *area, zoom)
        for index, out in enumerate(layer.out):
            taps = [
                (taken, source) for taken, source in zip(filters, sources[index:], strict=False) if source is not None
            ]
            for order, (taken, (mode, tensors)) in enumerate(taps):
                arguments = (*tensors, taken, biases[order > 0], out, mode, 1.0, int(layer.add or order > 0), *sizes)
                _launch(ws, variant, math.ceil(math.prod(area) / variant.blocks[0]), conv.outputs, *arguments)

    return block


def _sources(layer: Layer) -> list[tuple[int, tuple[Tensor, ...]] | None]:
    """For each frame that the layer reads: the kernels' `mode`, and their `x`, `factors`, `scales` and `shifts`."""
    unused, before = torch.zeros(layer.conv.inputs, device=layer.x.device), layer.before
    scale = unused if before is None else before.scale.float().contiguous()

    def source(frame: Tensor) -> tuple[int, tuple[Tensor, ...]]:
        if before is None:
            return 0, (frame, unused, unused, unused)
        if before.shift is not None:
            return 1, (frame, unused, scale, before.shift)
        return 2, (frame, before.factors(frame), scale, unused)

    return [*[None] * layer.blank, *map(source, (*layer.history, *layer.x))]


def _variant(ws: Workspace, kernel: str, channels: int) -> Variant:
    variant = ws.kernels and ws.kernels.best(kernel, ws.dtype, channels)
    assert variant, "only a layer with a fused candidate gets here"
    return variant


def _launch(ws: Workspace, variant: Variant, programs: int, channels: int, *arguments: object) -> None:
    assert ws.kernels
    per_program = variant.blocks[1 if variant.kernel == "implicit_conv" else 0]
    ws.kernels.launches[variant]((programs, math.ceil(channels / per_program), 1), *arguments)
