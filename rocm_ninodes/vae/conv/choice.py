"""The candidates for a 3x3 convolution. They race once for each layer shape on the user's device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...candidates import applicable
from .. import racing
from ..gemm import choose_backend
from ..workspace import Tiling, Workspace
from . import direct, fused, staged, unfolded, winograd
from .description import Activation, Algorithm, Conv, Convolution, Layer

__all__ = ["ALGORITHMS", "CANDIDATES", "candidates", "choose_algorithm", "choose_backend", "choose_convolution"]

CANDIDATES = [*direct.CANDIDATES, *winograd.CANDIDATES, *unfolded.CANDIDATES, *fused.CANDIDATES, *staged.CANDIDATES]
ALGORITHMS: dict[str, Algorithm] = {each.name: each.run for each in CANDIDATES}


def candidates(conv: Conv, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The eager algorithms that can run a layer. The first is the reference for the others."""
    return [each.name for each in applicable(CANDIDATES, Workspace({}, device, dtype, Tiling(1, 1, 1)), conv)]


def choose_algorithm(ws: Workspace, conv: Conv, pixels: int) -> str:
    """The name of what `choose_convolution` gives."""
    return choose_convolution(ws, conv, pixels).name


def choose_convolution(ws: Workspace, conv: Conv, pixels: int) -> Convolution:
    """The fastest algorithm for a layer with `pixels` outputs over all its frames."""
    edge = racing.sample_edge(ws, max(conv.inputs, conv.outputs))
    source = int(edge / conv.scale)

    def prepare(algorithm: Algorithm) -> Callable[[], Tensor]:
        *history, x = racing.noise(ws, (conv.taps, source, source, conv.inputs))
        scale, shift = racing.noise(ws, (2, conv.inputs)).float()
        before = Activation(scale + 1, shift if conv.taps == 1 else None) if conv.scale == 1 else None
        out: Tensor = x.new_zeros(1, edge, edge, conv.outputs)
        block = algorithm(ws, Layer(conv, x[None], out, before, history=history))

        def sample() -> Tensor:
            block(0, 0, source, source)
            return out

        return sample

    key = f"conv {conv.inputs}x{conv.outputs}x{conv.taps} scale {conv.scale}"
    winner = racing.select(ws, key, CANDIDATES, (ws, conv), prepare, edge, pixels, ws.algorithm)
    assert isinstance(winner, Convolution)
    return winner
