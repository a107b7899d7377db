"""A 3x3 convolution over a whole layer, one block at a time. Each block reads a halo, so blocks cannot show."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from ..context import Context, Cost
from .choice import choose_convolution
from .description import STEP, Conv, Convolution, Layer
from .staged import REACH
from .winograd import no_winograd

_LEAST_SLICE = 64


def convolve(context: Context, layer: Layer, algorithm: Convolution | None = None) -> None:
    """By this algorithm, or else by the fastest. A layer with many weights goes a slice of its outputs at a time."""
    conv, out = layer.conv, layer.out
    slices = min(math.ceil(conv.weight.numel() / context.tiling.weight_values), conv.outputs // _LEAST_SLICE)
    if slices < 2:
        _in_blocks(context, layer, algorithm)
        return
    size = math.ceil(conv.outputs / slices / _LEAST_SLICE) * _LEAST_SLICE
    for weight, bias, target in zip(conv.weight.split(size), conv.bias.split(size), out.split(size, 3), strict=True):
        part = context.buffers.get("slice", target.shape)
        _in_blocks(
            context, replace(layer, conv=replace(conv, weight=weight, bias=bias), out=part, add=False), algorithm
        )
        context.perform(partial(target.add_ if layer.add else target.copy_, part))


def _in_blocks(context: Context, layer: Layer, chosen: Convolution | None) -> None:
    conv, count, (_, height, width, _) = layer.conv, len(layer.out), layer.x.shape
    flops, pixels = 2 * conv.weight.numel(), math.prod(layer.out.shape[:3])

    def blocks(reach: int) -> tuple[int, int]:
        room = context.tiling.pixels(max(conv.inputs, conv.outputs), reach, _weights(conv)) / count
        return _block_shape(height, width, room / max(conv.scale, 1) ** 2)

    def work() -> None:
        algorithm = chosen or choose_convolution(context, conv, pixels)
        context.tally.algorithms[algorithm.label] += 1
        if algorithm.coarse:
            context.tally.coarse_work += flops * pixels
        block, (rows, columns) = algorithm.run(context, layer), blocks(algorithm.reach)
        for top, left in product(range(0, height, rows), range(0, width, columns)):
            block(top, left, rows, columns)
            context.advance(flops * count * min(rows, height - top) * min(columns, width - left) * conv.scale**2)

    context.perform(work, _cost(context, conv, flops * pixels, count + conv.taps - 1, blocks))


def _weights(conv: Conv) -> int:
    """As a block's size counts them. The frames of a video share a block, which leaves each of them little."""
    return conv.weight.numel() * 3 // 2 if conv.taps > 1 else 0


@lru_cache(maxsize=256)
def _block_shape(height: int, width: int, pixels: float) -> tuple[int, int]:
    """The one shape of a layer's blocks: within `pixels` with its halo, and with the least work over all."""

    def sizes(length: int) -> set[int]:
        steps = math.ceil(length / STEP)
        return {STEP * math.ceil(steps / parts) for parts in range(1, steps + 1)}

    def work(shape: tuple[int, int]) -> float:
        rows, columns = shape
        # A halo pixel is gathered but not multiplied, and a block has a fixed cost too.
        return math.ceil(height / rows) * math.ceil(width / columns) * (rows * columns + rows + columns + pixels / 8)

    shapes = product(sorted(sizes(height)), sorted(sizes(width)))
    return min((s for s in shapes if (s[0] + 2) * (s[1] + 2) <= pixels), key=work, default=(STEP, STEP))


def _cost(context: Context, conv: Conv, flops: float, frames: int, blocks: Callable[[int], tuple[int, int]]) -> Cost:
    """With the memory of whichever candidate needs the most."""
    source, far = (frames * math.prod(edge + 2 for edge in blocks(reach)) for reach in (1, REACH))
    growth, weights = max(conv.scale, 1) ** 2, conv.weight.numel()
    widest = source * growth * max(conv.inputs, conv.outputs)
    unfolded = source / frames * 9 * conv.inputs + (3 + context.halves) * source * growth * conv.outputs
    filters, slots = weights, {}
    if no_winograd(context, conv) is None:
        filters, widest = filters * 64 // 9, widest * 64 / 36
        slots["filters"] = filters
    transformed = (1 + context.halves) * (widest + filters) + 2 * weights
    staged = far * conv.inputs + 2 * weights if context.halves or context.dtype.itemsize == 2 else 0
    slots |= dict.fromkeys(("ping", "pong"), math.ceil(widest))
    return Cost(flops, slots, max(unfolded + 6 * weights, transformed, staged))
