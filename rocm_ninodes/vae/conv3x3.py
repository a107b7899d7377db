"""A network's 3x3 layer, by the name of its weights."""

from collections.abc import Sequence

from torch import Tensor

from ..errors import UnsupportedError
from ..operations.convolution.blocks import convolve
from ..operations.convolution.description import CAUSAL, Activation, Conv, Layer, Padding
from ..operations.cpu import large_weights
from .workspace import Workspace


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
