"""What the kernels share: sources, their plain forms, and the inputs of their trials.

A VAE's frame is `[H, W, C]`, and may be the first channels of a wider one, whose pixels are `pixel_stride` apart.
Every size is a run-time argument, and every offset into a frame is 64-bit, because an
activation of a 4096 px picture has more than 2**31 values.

`mode` says what is done to a value as it is read: 0 nothing; 1 `silu(x * scales + shifts)` by channel; 2 the same
with `x` first multiplied by its pixel's entry in `factors`. `edge` says what lies one pixel outside a frame: 0 zeros;
1 the pixel at the edge; 2 the one before that. With `add`, a result is added to what `out` holds. A `peak` with its
`growth` bounds an fp32 operand, as in `device/halves.py`; a 16-bit operand is taken as it is.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from ..device.halves import Peak, unit_of
from ..policy import MIXED
from .operation import INTERPRETED, Calls, Draw, Value, source

if TYPE_CHECKING:
    import triton.language as tl

DEPTH = 32
"""Staged frames and packed filters have their channels padded to a multiple of this."""
SIXTEEN_BITS = ((MIXED, 0), ("bf16", 0), ("fp16", 0), (MIXED, 1))
"""The precisions of a staged convolution, each with whether its rows are paired."""
TRIAL_HEIGHT, TRIAL_WIDTH, TRIAL_CHANNELS, TRIAL_OUTPUTS, TRIAL_DEPTH = 11, 13, 48, 80, 64


@source
def widened(x: Value) -> Value:
    """In fp32."""
    if INTERPRETED and x.dtype == tl.bfloat16:  # it has no arithmetic in bf16
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@source
def product(a: Value, b: Value, acc: Value) -> Value:
    """`acc + a @ b`, on the matrix units."""
    if INTERPRETED and a.dtype == tl.bfloat16:
        a, b = widened(a), widened(b)
    return tl.dot(a, b, acc)


@source
def rounded(x: Value, target: Value) -> Value:
    """An fp32 value in the 16 bits that `target` points to."""
    if INTERPRETED and target.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(target.dtype.element_ty)


@source
def activated(x: Value, factors: Value, pixel: Value, inside: Value, scale: Value, shift: Value, mode: Value) -> Value:
    """`[pixels, channels]` after its norm and SiLU, and zero outside the frame."""
    x = x.to(tl.float32)
    if mode > 0:
        factor = tl.load(factors + pixel, mask=inside & (mode > 1), other=1.0)
        x = x * factor[:, None] * scale[None, :] + shift[None, :]
        x = tl.where(inside[:, None], x * tl.sigmoid(x), 0.0)
    return x


@source
def reached(index: Value, size: Value, edge: Value) -> Value:
    """The row or column that padding reads in place of -1 or `size`. With zeros it stays outside the frame."""
    return tl.where(index == -1, edge - 1, tl.where(index == size, tl.maximum(size - edge, 0), index))


@source
def units(peak: Value, growth: Value) -> tuple[Value, Value]:
    """The unit of `halves.unit_of` for values up to `peak * growth`, and one over it."""
    exponent = tl.maximum(((tl.load(peak) * growth).to(tl.int32, bitcast=True) >> 23) & 255, 13) - 12
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


def unit_for(stored: Tensor, peak: Tensor, growth: float = 1.0) -> Tensor | float:
    """What a tensor is divided by on its way to 16 bits."""
    return unit_of(Peak(peak, growth)) if stored.dtype == torch.float32 else 1.0


def window_of(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    mode: int,
    top: int,
    left: int,
    rows: int,
    columns: int,
    edge: int,
) -> Tensor:
    """`[rows, columns, C]` of a frame from (top, left), activated and padded."""
    places, inside = [], []
    for start, count, size in ((top, rows, x.shape[0]), (left, columns, x.shape[1])):
        index = torch.arange(start, start + count, device=x.device)
        index = torch.where(index == -1, edge - 1, torch.where(index == size, max(size - edge, 0), index))
        places.append(index.clamp(0, size - 1))
        inside.append(places[-1] == index)
    values = x[places[0][:, None], places[1]].float()
    if mode > 1:
        values = values * factors.view(*x.shape[:2], 1)[places[0][:, None], places[1]]
    if mode > 0:
        values = functional.silu(values * scales + shifts)
    return torch.where((inside[0][:, None] & inside[1])[..., None], values, 0.0)


def store(result: Tensor, out: Tensor, add: int) -> None:
    """As much of `[..., rows, columns, K]` as fits."""
    target = out[..., : result.shape[-3], : result.shape[-2], :]
    result = result[..., : target.shape[-3], : target.shape[-2], :]
    target.copy_(result + target if add else result)


def frames(draw: Draw, *count: int) -> Calls:
    """Each way of reading a frame, with each padding."""
    for mode in range(3):
        size = (*count, TRIAL_HEIGHT, TRIAL_WIDTH)
        stride = TRIAL_CHANNELS + 16 * (mode == 0)
        tensors = draw(x=(*size, stride), factors=size, scales=(TRIAL_CHANNELS,), shifts=(TRIAL_CHANNELS,))
        yield {
            **tensors,
            "x": tensors["x"][..., :TRIAL_CHANNELS],
            "pixel_stride": stride,
            "mode": mode,
            "edge": (mode + 1) % 3,
            "height": TRIAL_HEIGHT,
            "width": TRIAL_WIDTH,
            "channels": TRIAL_CHANNELS,
        }


def peaks(draw: Draw, *names: str) -> dict[str, Tensor]:
    """Bounds on what `draw` gives."""
    return {name: value.abs() + 8 for name, value in draw(**dict.fromkeys(names, ())).items()}
