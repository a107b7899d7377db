"""What every 3x3 convolution algorithm is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...device.halves import FindPeak, Peak
from ...tuning.candidates import Candidate
from ..context import Context

STEP = 6
"""A block's edges are multiples of this many pixels, which suits every algorithm."""
EDGES = ("zeros", "replicate", "reflect")
_MIN_LENGTH = 1e-12
NARROW = 16
"""With this many channels or fewer, moving a layer's data costs more than multiplying it."""


@dataclass(frozen=True)
class Activation:
    """A norm whose statistics are known, and then SiLU: a function of single pixels."""

    scale: Tensor
    """[C]"""
    shift: Tensor | None
    """[C]. None makes it an RMS norm, which first scales each pixel by `factors`."""
    silu: bool = True
    peak: Peak | None = None
    """A bound on its results, if the statistics gave one."""
    epsilon: float = 0.0
    """What an RMS norm adds to a pixel's mean square."""

    def __call__(self, source: Tensor, out: Tensor) -> None:
        if self.shift is None:
            torch.mul(source, self.factors(source, self.epsilon), out=out).mul_(self.scale)
        else:
            torch.addcmul(self.shift, source, self.scale, out=out)
        if self.silu:
            functional.silu(out, inplace=True)

    @staticmethod
    def factors(source: Tensor, epsilon: float = 0.0) -> Tensor:
        """`[..., C] -> [..., 1]` in fp32: one over each pixel's root mean square."""
        length: Tensor = torch.linalg.vector_norm(source, dim=-1, keepdim=True, dtype=torch.float32)
        if epsilon:
            return length.square_().div_(source.shape[-1]).add_(epsilon).rsqrt_()
        return length.clamp_min_(_MIN_LENGTH).reciprocal_().mul_(source.shape[-1] ** 0.5)


@dataclass(frozen=True)
class Padding:
    """What a convolution reads beyond its input."""

    space: str = "zeros"
    """One of EDGES."""
    time: str = "zeros"
    """Or "replicate"."""
    ahead: int = 0
    """The frames after its own that an output frame reads. With 0 it is causal."""

    def around(self, past: list[Tensor], x: Tensor, last: bool) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """The frames that three taps read before and after a chunk `x`, given the clip's last two. None is zeros."""
        frames = [*past, *x]
        if not frames or (self.time == "zeros" and not self.ahead):  # a causal layer knows of its zeros
            return [*past], []
        start, end = (frames[0], frames[-1]) if self.time == "replicate" else (None, None)
        return [*[start] * (2 - self.ahead), *past][-2:], [end] * self.ahead if last else []


CAUSAL = Padding()


@dataclass(frozen=True)
class Conv:
    """A convolution that is 3x3 in space and covers `taps` frames."""

    weight: Tensor
    """[K, C, taps, 3, 3]"""
    bias: Tensor
    scale: float = 1
    """2 follows a nearest-neighbour upsampling. 0.5 has stride 2, and pads only below and to the right."""
    padding: Padding = CAUSAL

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
    """A convolution with its input `x`, `[T, H, W, C]`, whose pixels may lie apart, and its output."""

    conv: Conv
    x: Tensor
    out: Tensor
    before: Activation | None = None
    add: bool = False
    """Whether the result is added to what `out` holds."""
    history: Sequence[Tensor | None] = ()
    """The frames before those of `x`, each `[H, W, C]`, or None for zeros."""
    future: Sequence[Tensor | None] = ()
    """Those after them."""
    peak: FindPeak | None = None
    """A bound on all that it reads, where one is cheaper than reading it."""

    @property
    def blank(self) -> int:
        """The frames of zeros before the history."""
        return len(self.out) + self.conv.taps - 1 - len(self.history) - len(self.x) - len(self.future)

    @property
    def clips(self) -> list[Tensor | None]:
        """All that the layer reads, in order, each `[T, H, W, C]`. None is one frame of zeros."""
        history, future = (
            [None if size is None else size[None] for size in side] for side in (self.history, self.future)
        )
        own = [self.x] if len(self.x) else []
        return [*[None] * self.blank, *history, *own, *future]


Block = Callable[[int, int, int, int], None]
"""Computes what the input pixels at (top, left, rows, columns) give. They may reach past the edge."""

Algorithm = Callable[[Context, Layer], Block]

Kernel = Callable[[Tensor], Tensor]
"""A block with its halo, `[T + taps - 1, h + 2, w + 2, C]`, to its result, `[T, h * scale, w * scale, K]`.

The block lies in the slot "ping". A kernel may overwrite "ping" and "pong", and return a view of either.
"""


@dataclass(frozen=True)
class Convolution(Candidate[Algorithm]):
    """A candidate whose case is a Context and a Conv."""

    reach: int = 1
    """Its blocks may hold this many times the usual values."""


def too_narrow(conv: Conv) -> str | None:
    """An objection, from a candidate that saves only multiplications."""
    return "it has too few channels" if min(conv.inputs, conv.outputs) <= NARROW else None


def has_few_outputs(conv: Conv) -> bool:
    """Whether a layer makes a few channels of many, as a decoder's last one does."""
    return conv.outputs <= NARROW < conv.inputs
