"""The candidates for a 3x3 convolution. They race once for each layer shape on the user's device."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..context import Context
from ..cpu import candidates as cpu
from ..samples import NARROW_CHANNELS, NARROW_EDGE, Sample, choose, noise, sample_edge
from . import direct, fused, staged, unfolded, winograd
from .description import Activation, Algorithm, Conv, Convolution, Layer

CANDIDATES: list[Convolution] = [
    candidate for kind in (direct, cpu, winograd, unfolded, fused, staged) for candidate in kind.CANDIDATES
]


def choose_convolution(context: Context, conv: Conv, pixels: int) -> Convolution:
    """The fastest algorithm for a layer with `pixels` outputs over all its frames."""
    widest = max(conv.inputs, conv.outputs)
    own = _sample(context, conv, widest, sample_edge(context, widest))
    narrow = _sample(context, conv, NARROW_CHANNELS, sample_edge(context, NARROW_CHANNELS, NARROW_EDGE))
    return choose(context, CANDIDATES, (context, conv), pixels, own, narrow, context.algorithm)


def _sample(context: Context, whole: Conv, channels: int, edge: int) -> Sample:
    """Of a layer's first `channels` inputs and outputs."""
    inputs, outputs = min(whole.inputs, channels), min(whole.outputs, channels)
    source = int(edge / whole.scale)

    def prepare(algorithm: Algorithm) -> Callable[[], Tensor]:
        conv = replace(whole, weight=whole.weight[:outputs, :inputs], bias=whole.bias[:outputs])
        *history, x = noise(context, (conv.taps, source, source, conv.inputs))
        scale, shift = noise(context, (2, conv.inputs)).float()
        before = Activation(scale + 1, shift if conv.taps == 1 else None) if conv.scale == 1 else None
        out: Tensor = x.new_zeros(1, edge, edge, conv.outputs)
        block = algorithm(context, Layer(conv, x[None], out, before, history=history))

        def sample() -> Tensor:
            block(0, 0, source, source)
            return out

        return sample

    layer = f"conv {inputs}x{outputs}x{whole.taps} scale {whole.scale}"
    return Sample(layer, prepare, edge, 18 * inputs * outputs * whole.taps * edge**2)
