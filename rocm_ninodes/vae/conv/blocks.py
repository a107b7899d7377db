"""A 3x3 convolution over a whole layer, one block at a time. Each block reads a halo, so blocks cannot show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from torch import Tensor

from ...errors import UnsupportedError
from ..cpu import large_weights
from ..workspace import Cost, Workspace
from .choice import choose_convolution
from .description import CAUSAL, STEP, Activation, Conv, Convolution, Layer, Padding
from .staged import REACH
from .winograd import no_winograd

_LEAST_SLICE = 64


def conv3x3(
    ws: Workspace,
    name: str,
    x: Tensor,
    *,
    before: Activation | None = None,
    scale: float = 1,
    add_to: Tensor | None = None,
    history: Sequence[Tensor | None] = (),
    future: Sequence[Tensor | None] = (),
    padding: Padding = CAUSAL,
) -> Tensor:
    """`[T, H, W, C] -> [T, H * scale, W * scale, K]`.

    `before` is applied to each block as it is gathered, so the activated layer never exists whole. The result
    is added to `add_to` in place, or else goes into the activation slot that does not hold `x`. A layer with taps in
    time reads `history`, `x` and `future` in a row. A causal one reads zeros before that; one that looks ahead gives
    only the frames whose input is all there.
    """
    _, height, width, _ = x.shape
    frames = len(history) + len(x) + len(future)
    conv = _load(ws, name, x, scale, padding, frames)
    count = max(0, frames - conv.taps + 1) if padding.ahead else len(x)
    shape = (count, int(height * scale), int(width * scale), conv.outputs)
    if add_to is not None and add_to.shape != shape:
        raise UnsupportedError(f"{name} gives {conv.outputs} channels to a residual of {add_to.shape[3]}")
    out = ws.spare(shape, x) if add_to is None else add_to
    if count:
        layer = Layer(conv, x, out, before, add_to is not None, history, future)
        if large_weights.applies(ws, layer):
            large_weights.convolve(ws, layer)
        else:
            convolve(ws, layer)
    return out


def convolve(ws: Workspace, layer: Layer, algorithm: Convolution | None = None) -> None:
    """By this algorithm, or else by the fastest. A layer with many weights goes a slice of its outputs at a time."""
    conv, out = layer.conv, layer.out
    slices = min(math.ceil(conv.weight.numel() / ws.tiling.weight_values), conv.outputs // _LEAST_SLICE)
    if slices < 2:
        _in_blocks(ws, layer, algorithm)
        return
    size = math.ceil(conv.outputs / slices / _LEAST_SLICE) * _LEAST_SLICE
    for weight, bias, target in zip(conv.weight.split(size), conv.bias.split(size), out.split(size, 3), strict=True):
        part = ws.buffer("slice", target.shape)
        _in_blocks(ws, replace(layer, conv=replace(conv, weight=weight, bias=bias), out=part, add=False), algorithm)
        ws.perform(partial(target.add_ if layer.add else target.copy_, part))


def _in_blocks(ws: Workspace, layer: Layer, chosen: Convolution | None) -> None:
    conv, count, (_, height, width, _) = layer.conv, len(layer.out), layer.x.shape
    flops, pixels = 2 * conv.weight.numel(), math.prod(layer.out.shape[:3])

    def blocks(reach: int) -> tuple[int, int]:
        room = ws.tiling.pixels(max(conv.inputs, conv.outputs), reach, _weights(conv)) / count
        return _block_shape(height, width, room / max(conv.scale, 1) ** 2)

    def work() -> None:
        algorithm = chosen or choose_convolution(ws, conv, pixels)
        ws.algorithms[algorithm.label] += 1
        if algorithm.coarse:
            ws.coarse_work += flops * pixels
        block, (rows, columns) = algorithm.run(ws, layer), blocks(algorithm.reach)
        for top, left in product(range(0, height, rows), range(0, width, columns)):
            block(top, left, rows, columns)
            ws.advance(flops * count * min(rows, height - top) * min(columns, width - left) * conv.scale**2)

    ws.perform(work, _cost(ws, conv, flops * pixels, count + conv.taps - 1, blocks))


def _weights(conv: Conv) -> int:
    """As a block's size counts them. The frames of a video share a block, which leaves each of them little."""
    return conv.weight.numel() * 3 // 2 if conv.taps > 1 else 0


def _load(ws: Workspace, name: str, x: Tensor, scale: float, padding: Padding, frames: int) -> Conv:
    weight = ws.weight(f"{name}.weight")
    if weight.ndim not in (4, 5) or weight.shape[-2:] != (3, 3) or weight.shape[1] != x.shape[3]:
        raise UnsupportedError(f"{name} has shape {list(weight.shape)}, not 3x3 over {x.shape[3]} channels")
    if padding.space == "reflect" and (min(x.shape[1:3]) < 2 or scale == 2):
        raise UnsupportedError(f"{name} reflects an edge of one pixel, or an upsampled one")
    if weight.ndim == 4:
        weight = weight.unsqueeze(2)
    elif not padding.ahead:  # taps that would only ever meet the zeros before the first frame are left out
        weight = weight[:, :, -frames:]
    return Conv(weight, ws.weight(f"{name}.bias"), scale, padding)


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


def _cost(ws: Workspace, conv: Conv, flops: float, frames: int, blocks: Callable[[int], tuple[int, int]]) -> Cost:
    """With the memory of whichever candidate needs the most."""
    source, far = (frames * math.prod(edge + 2 for edge in blocks(reach)) for reach in (1, REACH))
    growth, weights = max(conv.scale, 1) ** 2, conv.weight.numel()
    widest = source * growth * max(conv.inputs, conv.outputs)
    unfolded = source / frames * 9 * conv.inputs + (3 + ws.halves) * source * growth * conv.outputs
    filters, slots = weights, {}
    if no_winograd(ws, conv) is None:
        filters, widest = filters * 64 // 9, widest * 64 / 36
        slots["filters"] = filters
    transformed = (1 + ws.halves) * (widest + filters) + 2 * weights
    staged = far * conv.inputs + 2 * weights if ws.halves or ws.dtype.itemsize == 2 else 0
    slots |= dict.fromkeys(("ping", "pong"), math.ceil(widest))
    return Cost(flops, slots, max(unfolded + 6 * weights, transformed, staged))
