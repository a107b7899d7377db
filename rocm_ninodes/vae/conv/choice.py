"""Which algorithm runs a layer: the candidates race once for each layer shape on the user's device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...policy import dtype_name
from ...race import Entrant, fastest
from .. import products
from ..workspace import Workspace
from .description import STEP, Activation, Algorithm, Conv, Layer
from .direct import direct, shifted
from .fused import fused_candidates, fused_direct, fused_winograd
from .gathering import gathered
from .winograd import winograd

ALGORITHMS: dict[str, Algorithm] = {
    "direct": partial(gathered, direct),
    "shifted": partial(gathered, shifted),
    "winograd": partial(gathered, partial(winograd, products.blas)),
    "winograd-onednn": partial(gathered, partial(winograd, products.onednn)),
    "winograd-grouped": partial(gathered, partial(winograd, products.grouped)),
    "fused-winograd": fused_winograd,
    "fused-direct": fused_direct,
}
_NARROW = 16
"""With this many channels or fewer, the transforms cost more than Winograd saves."""


def candidates(conv: Conv, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The eager algorithms that can run a layer. The first is the reference for the others."""
    if conv.scale == 1 and conv.outputs <= _NARROW < conv.inputs:
        return ["direct", "shifted"]
    if dtype != torch.float32 or conv.scale < 1 or min(conv.inputs, conv.outputs) <= _NARROW:
        return ["direct"]
    on_cpu = ["winograd-onednn", "winograd-grouped"] if products.has_onednn(device, dtype) else []
    return ["direct", *on_cpu, "winograd"]


def choose_algorithm(ws: Workspace, conv: Conv, pixels: int) -> str:
    """The fastest algorithm for a layer with `pixels` outputs over all its frames."""
    names, fused = candidates(conv, ws.device, ws.dtype), fused_candidates(ws, conv)
    if ws.algorithm is not None:
        return ws.algorithm if ws.algorithm in names + fused else names[0]
    if fused and ws.kernels and ws.kernels.forced:
        return fused[0]
    edge = _sample_edge(ws)
    source = int(edge / conv.scale)

    def entrant(name: str) -> Callable[[], Tensor]:
        *history, x = _noise(ws, (conv.taps, source, source, conv.inputs))
        scale, shift = _noise(ws, (2, conv.inputs)).float()
        before = Activation(scale + 1, shift if conv.taps == 1 else None) if conv.scale == 1 else None
        out: Tensor = x.new_empty(1, edge, edge, conv.outputs)
        block = ALGORITHMS[name](ws, Layer(conv, x[None], out, before, history=history))

        def sample() -> Tensor:
            block(0, 0, source, source)
            return out

        return sample

    key = f"conv {conv.inputs}x{conv.outputs}x{conv.taps} scale {conv.scale}"
    key += f" with kernels {ws.kernels.identity}" if fused and ws.kernels else ""
    return _race(ws, key, {name: partial(entrant, name) for name in names + fused}, pixels)


def choose_backend(ws: Workspace, pixels: int) -> products.Backend:
    """The faster way to multiply `pixels` rows by one matrix."""
    if ws.algorithm is not None or not products.has_onednn(ws.device, ws.dtype):
        return products.blas
    backends = {"blas": products.blas, "onednn": products.onednn}
    shape = (1, _sample_edge(ws) ** 2, 1, 256)

    def entrant(name: str) -> Callable[[], Tensor]:
        product, sample = backends[name](_noise(ws, (1, 256, 256, 1))), _noise(ws, shape)
        return lambda: product(sample, ws.buffer("ping", shape))

    return backends[_race(ws, "matmul", {name: partial(entrant, name) for name in backends}, pixels)]


def _race(ws: Workspace, key: str, entrants: dict[str, Entrant], pixels: int) -> str:
    edge = _sample_edge(ws)
    if len(entrants) == 1 or ws.store is None or pixels < edge**2:
        return next(iter(entrants))
    key = f"{key} {dtype_name(ws.dtype)} on {edge} px"
    return fastest(ws.store, key, entrants, pixels / edge**2, ws.device, lambda: ws.advance(0))


def _sample_edge(ws: Workspace) -> int:
    """Large enough to keep the device busy, small enough that a race costs little."""
    edge = 48 if ws.device.type == "cpu" else 192
    return max(2 * STEP, min(edge, ws.tiling.tile // (2 * STEP) * 2 * STEP))


def _noise(ws: Workspace, shape: tuple[int, ...]) -> Tensor:
    """The same values for every entrant, drawn without touching torch's global generator."""
    generator = torch.Generator(ws.device).manual_seed(0)
    return torch.rand(shape, generator=generator, dtype=ws.dtype, device=ws.device).sub_(0.5)
