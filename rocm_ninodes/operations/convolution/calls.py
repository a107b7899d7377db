"""One call of torch's `conv2d` or `conv3d`, and how the engine's algorithms do it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...device.halves import FindPeak
from ...kernels.operation import ALIGNMENT
from ...policy import DTYPES, dtype_name
from ...tuning.budget import can_pay
from ..context import Context
from .blocks import convolve
from .choice import choose_convolution
from .description import NARROW, Conv, Convolution, Layer

LEAST_PIXELS = 48 * 48
_DOUBLINGS = (4, 3, 2, 1, 0)
"""Of LEAST_PIXELS, in a race's sample, so that layers of like sizes share one race. The first outgrows the caches."""
_RUNS = 20
"""Of the sample: ten in the race against torch, and as many among our own algorithms before that."""


@dataclass(frozen=True)
class Call:
    """With a stride and a dilation of 1, and one group."""

    x: Tensor
    """`[B, C, H, W]` or `[B, C, T, H, W]`"""
    weight: Tensor
    bias: Tensor | None
    padding: tuple[int, ...]
    """Zeros on both sides of each axis."""
    peak: FindPeak | None = None
    """A bound on `x`, where one is cheaper than reading it."""

    @property
    def result_size(self) -> list[int]:
        """`[H, W]` or `[T, H, W]`"""
        axes = zip(self.x.shape[2:], self.padding, self.weight.shape[2:], strict=True)
        return [size + 2 * padding - taps + 1 for size, padding, taps in axes]

    @property
    def pixels(self) -> int:
        """Of the result."""
        return len(self.x) * math.prod(self.result_size)

    @property
    def is_channels_last(self) -> bool:
        """Whether the kernels can read `x` where it lies. Its pixels may have room for more channels."""
        frames = self.x.movedim(1, -1)
        strides = [self.x.stride(-1) * math.prod(frames.shape[axis + 1 : -1]) for axis in range(frames.ndim - 1)]
        fits = all(size == 1 or a == b for size, a, b in zip(frames.shape, frames.stride(), [*strides, 1], strict=True))
        aligned = frames.is_contiguous() or self.x.stride(-1) % ALIGNMENT == 0
        return fits and aligned and int(self.x.storage_offset()) * self.x.itemsize % ALIGNMENT == 0

    def objection(self) -> str | None:
        """Why the engine does not take it."""
        x, weight = self.x, self.weight
        if any(
            (other.dtype, other.device) != (x.dtype, x.device) for other in (weight, self.bias) if other is not None
        ):
            return "its operands are of different kinds"
        if x.dtype not in DTYPES.values() or x.ndim != weight.ndim or x.shape[1] != weight.shape[1]:
            return "its input is of an odd kind"
        taps, kernel = weight.shape[2:-2], weight.shape[-2:]
        if (
            kernel != (3, 3)
            or taps not in ((), (1,), (3,))
            or max(self.padding) > 1
            or (taps == (1,) and self.padding[0])
        ):
            return "it is neither 3x3 nor 3x3x3"
        is_large = weight.shape[1] > NARROW and min(self.result_size) > 0 and self.pixels >= LEAST_PIXELS
        return None if is_large else "it is small"

    def sample_pixels(self, layers: int) -> int:
        """The largest sample whose race this many such calls can pay for, or 0."""
        flops = 2 * self.weight.numel()
        work = layers * flops * self.pixels
        sizes = (LEAST_PIXELS << count for count in _DOUBLINGS if LEAST_PIXELS << count <= self.pixels)
        return next((size for size in sizes if can_pay(_RUNS * flops * size, work, self.x.device)), 0)

    def sample(self, pixels: int) -> "Call":
        """A corner of the real input, in its layout, of about this size."""
        edge, x = math.isqrt(pixels), self.x
        x = x[..., :edge, : max(edge, int(pixels / min(edge, x.shape[-2])))]
        frames = math.ceil(pixels / math.prod(x.shape[-2:]))
        x = x[:frames] if x.ndim == 4 else x[:1, :, : frames + 2]
        return replace(self, x=_channels_last(x) if self.is_channels_last else x.contiguous(), peak=None)

    def name(self) -> str:
        """For its race."""
        (outputs, inputs, *kernel), layout = self.weight.shape, "last" if self.is_channels_last else "first"
        return (
            f"conv {inputs}x{outputs} of {'x'.join(map(str, kernel))} padded {''.join(map(str, self.padding))} "
            f"{dtype_name(self.x.dtype)}, channels {layout}"
        )


def by_torch(call: Call) -> Tensor:
    """As the model asked for it."""
    return (torch.conv2d if call.x.ndim == 4 else torch.conv3d)(call.x, call.weight, call.bias, 1, call.padding)


def algorithm_for(context: Context, call: Call) -> Convolution:
    """The fastest of ours."""
    return choose_convolution(context, _conv(call), call.pixels)


def by_engine(context: Context, algorithm: Convolution, call: Call) -> Tensor:
    """The result has its channels last. An edge without padding is worked out too, and then left off."""
    conv = _conv(call)
    x = (call.x if call.is_channels_last else _channels_last(call.x)).movedim(1, -1)
    clips, before = (x, call.padding[0]) if x.ndim == 5 else (x[None], 0)
    length = clips.shape[1] + 2 * before - conv.taps + 1
    out = x.new_empty(len(clips), length, *x.shape[-3:-1], conv.outputs)
    count = context.tiling.chunk(math.prod(x.shape[-3:]))
    for clip, frames in zip(clips, out, strict=True):
        for start in range(0, length, count):
            target = frames[start : start + count]
            end = start - before + len(target) + conv.taps - 1
            zeros: Sequence[None] = [None] * max(0, end - len(clip))
            layer = Layer(conv, clip[max(0, start - before) : end], target, future=zeros, peak=call.peak)
            convolve(context, layer, algorithm)
    rows, columns = (slice(None) if padding else slice(1, -1) for padding in call.padding[-2:])
    return (out if x.ndim == 5 else out[0])[..., rows, columns, :].movedim(-1, 1)


def _conv(call: Call) -> Conv:
    bias = call.weight.new_zeros(len(call.weight)) if call.bias is None else call.bias
    return Conv(call.weight if call.weight.ndim == 5 else call.weight.unsqueeze(2), bias)


def _channels_last(x: Tensor) -> Tensor:
    frames = x.movedim(1, -1)
    return frames.new_empty(frames.shape).copy_(frames).movedim(-1, 1)
