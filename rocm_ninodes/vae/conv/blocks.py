"""A 3x3 convolution over a whole layer, one block at a time. Each block reads a halo, so blocks cannot show."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

from torch import Tensor

from ...errors import UnsupportedError
from ..workspace import Workspace
from .choice import ALGORITHMS, candidates, choose_algorithm
from .description import STEP, Activation, Conv, Layer


def conv3x3(
    ws: Workspace,
    name: str,
    x: Tensor,
    *,
    before: Activation | None = None,
    scale: float = 1,
    add_to: Tensor | None = None,
    history: Sequence[Tensor] = (),
) -> Tensor:
    """`[T, H, W, C] -> [T, H * scale, W * scale, K]`, with zero padding.

    `before` is applied to each block as it is gathered, so the activated layer never exists whole. The result
    is added to `add_to` in place, or else goes into the activation slot that does not hold `x`. A causal layer
    reads the frames in `history`, each `[H, W, C]`, before those of `x`, and zeros before that.
    """
    count, height, width, _ = x.shape
    conv = _load(ws, name, x, scale, len(history) + count)
    shape = (count, int(height * scale), int(width * scale), conv.outputs)
    if add_to is not None and add_to.shape != shape:
        raise UnsupportedError(f"{name} gives {conv.outputs} channels to a residual of {add_to.shape[3]}")
    out = ws.spare(shape, x) if add_to is None else add_to

    pixels = ws.tiling.pixels(max(conv.inputs, conv.outputs)) / count
    rows, columns = _block_shape(height, width, pixels / max(scale, 1) ** 2)
    flops = 2 * conv.weight.numel()
    if ws.dry:
        _reserve(ws, conv, count + conv.taps - 1, rows, columns)
        ws.advance(flops * math.prod(shape[:3]))
        return out

    algorithm = choose_algorithm(ws, conv, math.prod(shape[:3]))
    ws.algorithms[algorithm] += 1
    block = ALGORITHMS[algorithm](ws, Layer(conv, x, out, before, add_to is not None, history))
    for top, left in product(range(0, height, rows), range(0, width, columns)):
        block(top, left, rows, columns)
        ws.advance(flops * count * min(rows, height - top) * min(columns, width - left) * scale**2)
    return out


def _load(ws: Workspace, name: str, x: Tensor, scale: float, frames: int) -> Conv:
    weight = ws.weight(f"{name}.weight")
    if weight.ndim not in (4, 5) or weight.shape[-2:] != (3, 3) or weight.shape[1] != x.shape[3]:
        raise UnsupportedError(f"{name} has shape {list(weight.shape)}, not 3x3 over {x.shape[3]} channels")
    # Taps that would only ever meet the zeros before the first frame are left out.
    return Conv(weight.unsqueeze(2) if weight.ndim == 4 else weight[:, :, -frames:], ws.weight(f"{name}.bias"), scale)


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


def _reserve(ws: Workspace, conv: Conv, frames: int, rows: int, columns: int) -> None:
    """Count the memory of whichever candidate needs the most."""
    source, growth = frames * (rows + 2) * (columns + 2), max(conv.scale, 1) ** 2
    widest = source * growth * max(conv.inputs, conv.outputs)
    unfolded = source / frames * 9 * conv.inputs + 3 * source * growth * conv.outputs
    filters = conv.weight.numel()
    if "winograd" in candidates(conv, ws.device, ws.dtype):
        filters, widest = filters * 64 // 9, widest * 64 / 36
        ws.buffer("filters", (filters,), shrink=True)
    for slot in ("ping", "pong"):
        ws.buffer(slot, (math.ceil(widest),))
    ws.reserve(max(unfolded + 6 * conv.weight.numel(), widest + 2 * conv.weight.numel() + filters))
