"""Running an eager kernel on a layer: gather a block with its halo, convolve it, and put the result in place."""

from collections.abc import Callable

from torch import Tensor

from ..workspace import Workspace
from .description import Activation, Block, Conv, Kernel, Layer


def gathered(prepare: Callable[[Workspace, Conv], Kernel], ws: Workspace, layer: Layer) -> Block:
    """The algorithm that feeds the kernel which `prepare` makes."""
    conv, kernel = layer.conv, prepare(ws, layer.conv)

    def run(top: int, left: int, rows: int, columns: int) -> None:
        block = ws.buffer("ping", (len(layer.x) + conv.taps - 1, rows + 2, columns + 2, conv.inputs))
        block[: layer.blank] = 0
        for index, frame in enumerate(layer.history, layer.blank):
            _gather(frame[None], top, left, block[index : index + 1], layer.before)
        _gather(layer.x, top, left, block[conv.taps - 1 :], layer.before)

        y0, y1, x0, x1 = (int(edge * conv.scale) for edge in (top, top + rows, left, left + columns))
        target = layer.out[:, y0:y1, x0:x1]
        result = kernel(block)[:, : target.shape[1], : target.shape[2]]
        if layer.add:
            target.add_(result)
        else:
            target.copy_(result)

    return run


def _gather(x: Tensor, top: int, left: int, block: Tensor, before: Activation | None) -> None:
    """Fill a block from the pixel above and to the left of (top, left), with zeros outside the image."""
    y0, x0 = int(top == 0), int(left == 0)
    source = x[:, top - 1 + y0 : top - 1 + block.shape[1], left - 1 + x0 : left - 1 + block.shape[2]]
    y1, x1 = y0 + source.shape[1], x0 + source.shape[2]
    inside = block[:, y0:y1, x0:x1]
    if before is None:
        inside.copy_(source)
    else:
        before(source, inside)
    if inside.shape != block.shape:
        for border in (block[:, :y0], block[:, y1:], block[:, :, :x0], block[:, :, x1:]):
            border.zero_()
