"""What every 3x3 convolution algorithm is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .workspace import Workspace

STEP = 6
"""A block's edges are multiples of this many pixels, which suits every algorithm."""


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


Kernel = Callable[[Tensor], Tensor]
"""A block with its halo, `[T + taps - 1, h + 2, w + 2, C]`, to its result, `[T, h * scale, w * scale, K]`.

The block lies in the slot "ping". A kernel may overwrite "ping" and "pong", and return a view of either.
"""

Algorithm = Callable[[Workspace, Conv], Kernel]
