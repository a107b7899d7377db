"""Running an eager kernel on a layer: gather a block with its halo, convolve it, and put the result in place."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..context import Context
from ..cpu.rounding import round_in_place
from .description import EDGES, Activation, Block, Conv, Kernel, Layer, too_narrow


def gathered(
    prepare: Callable[[Context, Conv], Kernel], context: Context, layer: Layer, any_size: bool = False
) -> Block:
    """The algorithm that feeds the kernel which `prepare` makes. If that takes `any_size`, blocks end at the edge."""
    conv, clips, rounds = layer.conv, layer.clips, context.rounds and not too_narrow(layer.conv)
    kernel = prepare(context, replace(conv, weight=round_in_place(conv.weight.clone())) if rounds else conv)

    def run(top: int, left: int, rows: int, columns: int) -> None:
        if any_size and conv.scale >= 1:
            rows, columns = min(rows, layer.x.shape[1] - top), min(columns, layer.x.shape[2] - left)
        block, done = (
            context.buffers.get("ping", (len(layer.out) + conv.taps - 1, rows + 2, columns + 2, conv.inputs)),
            0,
        )
        for clip in clips:
            part = block[done : done + (1 if clip is None else len(clip))]
            done += len(part)
            if clip is None:
                part.zero_()
            else:
                _gather(clip, top, left, part, layer.before, conv.padding.space)
        if rounds:
            round_in_place(block)

        y0, y1, x0, x1 = (int(edge * conv.scale) for edge in (top, top + rows, left, left + columns))
        target = layer.out[:, y0:y1, x0:x1]
        result = kernel(block)[:, : target.shape[1], : target.shape[2]]
        if layer.add:
            target.add_(result)
        else:
            target.copy_(result)

    return run


def _gather(x: Tensor, top: int, left: int, block: Tensor, before: Activation | None, padding: str) -> None:
    """Fill a block from the pixel above and to the left of (top, left), with padding outside the image."""
    y0, x0 = int(top == 0), int(left == 0)
    source = x[:, top - 1 + y0 : top - 1 + block.shape[1], left - 1 + x0 : left - 1 + block.shape[2]]
    y1, x1 = y0 + source.shape[1], x0 + source.shape[2]
    inside = block[:, y0:y1, x0:x1]
    if before is None:
        inside.copy_(source)
    else:
        before(source, inside)
    for axis, start, end in ((1, y0, y1), (2, x0, x1)):
        lines, back = block.movedim(axis, 0), EDGES.index(padding)
        if end < len(lines):
            lines[end:].zero_()
            if back:
                lines[end].copy_(lines[end - back])
        if start and back:
            lines[0].copy_(lines[back])
        elif start:
            lines[0].zero_()
