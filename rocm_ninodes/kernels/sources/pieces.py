# mypy: ignore-errors
"""What several kernels do."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def activated(
    x: tensor, factors: tensor, pixel: tensor, inside: tensor, scale: tensor, shift: tensor, mode: tensor
) -> tensor:
    """`[pixels, channels]` after its norm and SiLU, and zero outside the frame."""
    x = x.to(tl.float32)
    if mode > 0:
        factor = tl.load(factors + pixel, mask=inside & (mode > 1), other=1.0)
        x = x * factor[:, None] * scale[None, :] + shift[None, :]
        x = tl.where(inside[:, None], x * tl.sigmoid(x), 0.0)
    return x


@triton.jit
def reached(index: tensor, size: tensor, edge: tensor) -> tensor:
    """The row or column that padding reads in place of -1 or `size`. With zeros it stays outside the frame."""
    return tl.where(index == -1, edge - 1, tl.where(index == size, tl.maximum(size - edge, 0), index))


@triton.jit
def units(peak: tensor, growth: tensor) -> tuple[tensor, tensor]:
    """The unit of `halves.unit_of` for values up to `peak * growth`, and one over it."""
    exponent = tl.maximum(((tl.load(peak) * growth).to(tl.int32, bitcast=True) >> 23) & 255, 13) - 12
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)
