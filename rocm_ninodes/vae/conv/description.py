"""What every 3x3 convolution algorithm is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..workspace import Workspace

STEP = 6
"""A block's edges are multiples of this many pixels, which suits every algorithm."""
_MIN_LENGTH = 1e-12


@dataclass(frozen=True)
class Activation:
    """A norm whose statistics are known, and then SiLU: a function of single pixels."""

    scale: Tensor
    """[C]"""
    shift: Tensor | None
    """[C]. None makes it an RMS norm, which first scales each pixel by `factors`."""
    silu: bool = True

    def __call__(self, source: Tensor, out: Tensor) -> None:
        if self.shift is None:
            torch.mul(source, self.factors(source), out=out).mul_(self.scale)
        else:
            torch.addcmul(self.shift, source, self.scale, out=out)
        if self.silu:
            functional.silu(out, inplace=True)

    @staticmethod
    def factors(source: Tensor) -> Tensor:
        """`[..., C] -> [..., 1]` in fp32: one over each pixel's root mean square."""
        length: Tensor = torch.linalg.vector_norm(source, dim=-1, keepdim=True, dtype=torch.float32)
        return length.clamp_min_(_MIN_LENGTH).reciprocal_().mul_(source.shape[-1] ** 0.5)


@dataclass(frozen=True)
class Conv:
    """A convolution that is 3x3 in space and covers `taps` frames."""

    weight: Tensor
    """[K, C, taps, 3, 3]"""
    bias: Tensor
    scale: float = 1
    """2 follows a nearest-neighbour upsampling. 0.5 has stride 2, and pads only below and to the right."""

    @property
    def outputs(self) -> int:
        """K, the channels out."""
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        """C, the channels in."""
        return self.weight.shape[1]

    @property
    def taps(self) -> int:
        """The frames that one output frame reads."""
        return self.weight.shape[2]


@dataclass(frozen=True)
class Layer:
    """A convolution with its input `x`, `[T, H, W, C]`, and its output."""

    conv: Conv
    x: Tensor
    out: Tensor
    before: Activation | None = None
    add: bool = False
    """Whether the result is added to what `out` holds."""
    history: Sequence[Tensor] = ()
    """The frames before those of `x`, each `[H, W, C]`."""

    @property
    def blank(self) -> int:
        """The frames of zeros before the history."""
        return self.conv.taps - 1 - len(self.history)


Block = Callable[[int, int, int, int], None]
"""Computes what the input pixels at (top, left, rows, columns) give. They may reach past the edge."""

Algorithm = Callable[[Workspace, Layer], Block]

Kernel = Callable[[Tensor], Tensor]
"""A block with its halo, `[T + taps - 1, h + 2, w + 2, C]`, to its result, `[T, h * scale, w * scale, K]`.

The block lies in the slot "ping". A kernel may overwrite "ping" and "pong", and return a view of either.
"""
