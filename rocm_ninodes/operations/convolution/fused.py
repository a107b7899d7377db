"""Winograd with one kernel before the products and one after them.

Norm and SiLU happen as a value is read, and bias and residual as it is written, so no block is gathered.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import product as pairs
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...device.constants import on_device
from ...device.halves import Peak
from ...hardware import CACHE_BYTES
from ...tuning.candidates import in_each_tiling
from ..context import Context
from ..objections import no_kernels
from .description import STEP, Block, Conv, Convolution, Layer
from .reading import input_peak, sources, unreadable
from .winograd import backend_for, no_winograd, prepare_product, transforms

_GAP = 32
"""Values between tiles. Rows that lie a multiple of 2,048 bytes apart collide in that chip's caches."""


def fused_winograd(context: Context, layer: Layer, rank: int = 0) -> Block:
    """Three launches for each block of a picture, in the tile settings of that rank."""
    assert context.kernels
    conv, run, upsample = layer.conv, context.kernels.run, layer.conv.scale == 2
    matrix = transforms(upsample)[0]
    (points, span), scale = matrix.shape, int(conv.scale)
    b, a = on_device(context.device, _padded_transforms, upsample)
    product = prepare_product(backend_for(context, conv, layer.out.numel() // conv.outputs), context, conv)
    read = context.kernels.ranked("winograd_input", "fp32", conv.inputs)[: rank + 1][-1]
    write = context.kernels.ranked("winograd_output", "fp32", conv.outputs)[rank]
    frames, (count, height, width, _) = list(_frames(layer)), layer.out.shape
    reading = {"b": b, "span": span, "step": STEP // scale}
    writing = {"a": a, "biases": conv.bias.contiguous(), "add": int(layer.add), "channels": conv.outputs}

    @cache
    def peak() -> Peak:
        bound, growth = input_peak(layer)
        return Peak(bound, growth * float(np.abs(matrix).sum(1).max()) ** 2)

    def grouped(tiles: Tensor) -> Tensor:
        return torch.unflatten(tiles[..., :-_GAP], 2, (points**2, -1))

    def block(top: int, left: int, rows: int, columns: int) -> None:
        tiles, grid = (
            rows * columns * scale**2 // STEP**2,
            {"across": columns * scale // STEP, "points": points, "gap": _GAP},
        )
        v = context.buffers.get("pong", (len(frames), tiles, points**2 * conv.inputs + _GAP))
        m = context.buffers.get("ping", (count, tiles, points**2 * conv.outputs + _GAP))
        for frame, out in zip(frames, v, strict=True):
            if frame is None:
                out.zero_()
            else:
                run(read, v=out, top=top, left=left, **frame, **reading, **grid)
        product(grouped(v), grouped(m), peak)  # with several groups, every candidate writes into its second argument
        for products, out in zip(m, layer.out, strict=True):
            run(
                write,
                m=products,
                out=out,
                height=height,
                width=width,
                top=top * scale,
                left=left * scale,
                **writing,
                **grid,
            )

    return block


def cached_winograd(context: Context, layer: Layer) -> Block:
    """The same in pieces whose transformed input, filters and products fit the cache together.

    That spares the memory most of its traffic, at the price of many more launches.
    """
    whole, (count, height, width, _) = fused_winograd(context, layer), layer.x.shape
    step, tiles = int(STEP / layer.conv.scale), max(1, cached_tiles(layer.conv, max(count, len(layer.out))))

    def block(top: int, left: int, rows: int, columns: int) -> None:
        down, across = (math.ceil(size / step) for size in (min(rows, height - top), min(columns, width - left)))
        wide = math.ceil(across / math.ceil(across / math.isqrt(tiles)))
        high = math.ceil(down / math.ceil(down / (tiles // wide)))
        for y, x in pairs(range(0, down, high), range(0, across, wide)):
            whole(top + y * step, left + x * step, min(high, down - y) * step, min(wide, across - x) * step)

    return block


def cached_tiles(conv: Conv, frames: int) -> int:
    """How many tiles of `frames` frames fit seven eighths of the cache beside the transformed filters."""
    room = CACHE_BYTES * 7 // 8 // (4 * len(transforms(conv.scale == 2)[0]) ** 2) - conv.weight.numel() // 9
    return room // ((frames + conv.taps - 1) * conv.inputs + frames * conv.outputs + frames + 1)


def _frames(layer: Layer) -> Iterator[dict[str, Any] | None]:
    for source in sources(layer):
        for index in range(len(source["x"]) if source else 1):
            own = ("x", "factors") if source and source["mode"] == 2 else ("x",)
            yield source and source | {name: source[name][index] for name in own}


def _padded_transforms(upsample: bool) -> np.ndarray:
    b, _, a = transforms(upsample)
    return np.stack([np.pad(matrix, [(0, 8 - size) for size in matrix.shape]) for matrix in (b, a)])


def _objection(context: Context, conv: Conv, rank: int = 0) -> str | None:
    kernels = no_kernels(context, "fp32", "winograd_input", "winograd_output", rank=rank)
    return no_winograd(context, conv) or unreadable(conv) or kernels


def _no_cache(context: Context, conv: Conv) -> str | None:
    """Below this many tiles a piece cannot fill the device."""
    return _objection(context, conv) or (None if cached_tiles(conv, 1) >= 64 else "its filters alone fill the cache")


def _tiled(rank: int) -> Convolution:
    run, objection = partial(fused_winograd, rank=rank), partial(_objection, rank=rank)
    return Convolution("fused-winograd", run, "direct", objection, kernel=True)


CANDIDATES = [
    *in_each_tiling(2, _tiled),
    Convolution("fused-winograd-cached", cached_winograd, "direct", _no_cache, kernel=True),
]
