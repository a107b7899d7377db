"""The candidates for a 3x3 convolution. They race once for each layer shape on the user's device."""

from collections.abc import Callable

from torch import Tensor

from ..cpu import candidates as cpu
from ..workspace import Workspace
from . import direct, fused, staged, unfolded, winograd
from .description import Activation, Algorithm, Conv, Convolution, Layer

CANDIDATES: list[Convolution] = [
    candidate for kind in (direct, cpu, winograd, unfolded, fused, staged) for candidate in kind.CANDIDATES
]


def choose_convolution(ws: Workspace, conv: Conv, pixels: int) -> Convolution:
    """The fastest algorithm for a layer with `pixels` outputs over all its frames."""
    edge = ws.sample_edge(max(conv.inputs, conv.outputs))
    source = int(edge / conv.scale)

    def prepare(algorithm: Algorithm) -> Callable[[], Tensor]:
        *history, x = ws.noise((conv.taps, source, source, conv.inputs))
        scale, shift = ws.noise((2, conv.inputs)).float()
        before = Activation(scale + 1, shift if conv.taps == 1 else None) if conv.scale == 1 else None
        out: Tensor = x.new_zeros(1, edge, edge, conv.outputs)
        block = algorithm(ws, Layer(conv, x[None], out, before, history=history))

        def sample() -> Tensor:
            block(0, 0, source, source)
            return out

        return sample

    key = f"conv {conv.inputs}x{conv.outputs}x{conv.taps} scale {conv.scale}"
    return ws.choose(key, CANDIDATES, (ws, conv), prepare, edge, pixels, ws.algorithm)
