"""Choosing among candidates for one layer of a run: the size of the sample, and the key of the race."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..candidates import Candidate, Race, applicable, choose
from ..policy import dtype_name
from .conv.description import STEP
from .workspace import Workspace

_Run = TypeVar("_Run")
_LEAST_EDGE = 48
"""A layer with fewer pixels than this squared is not worth a race."""
_GPU_SAMPLE_VALUES = 128 * 192**2


def select(
    ws: Workspace,
    key: str,
    candidates: Sequence[Candidate[_Run]],
    case: Sequence[object],
    prepare: Callable[[_Run], Callable[[], Tensor]],
    edge: int,
    pixels: int,
    wanted: str | None,
) -> Candidate[_Run]:
    """The candidate for `pixels` of work, raced on a sample `edge` pixels wide. The run notes why the others lost."""
    kernels = [each for each in applicable(candidates, *case) if each.kernel]
    if wanted is None and kernels and ws.kernels and ws.kernels.forced:
        wanted = max(kernels, key=lambda each: each.coarse).name
    race = None
    if ws.store is not None and pixels >= min(edge, _LEAST_EDGE) ** 2:
        stored = f"{key} with kernels {ws.kernels.identity}" if kernels and ws.kernels else key
        precision = dtype_name(ws.dtype) if ws.device.type == "cpu" else ws.precision  # a CPU has the same field
        race = Race(ws.store, f"{stored} {precision} on {edge} px", prepare, pixels / edge**2, ws.device, ws.checkpoint)
    choice = choose(candidates, case, race, wanted)
    ws.choices[key] = choice
    return choice.winner


def sample_edge(ws: Workspace, channels: int) -> int:
    """Large enough to keep the device busy and to outgrow a GPU's cache, small enough that a race costs little."""
    edge = (
        _LEAST_EDGE
        if ws.device.type == "cpu"
        else max(_LEAST_EDGE, min(192, math.isqrt(_GPU_SAMPLE_VALUES // channels)))
    )
    return max(1, min(edge, ws.tiling.tile) // (2 * STEP)) * 2 * STEP


def noise(ws: Workspace, shape: Sequence[int]) -> Tensor:
    """The same values for every entrant, drawn without touching torch's global generator."""
    generator = torch.Generator(ws.device).manual_seed(0)
    return torch.rand(shape, generator=generator, dtype=ws.dtype, device=ws.device).sub_(0.5)


def needs_kernels(ws: Workspace, precision: str, *kernels: str, **constants: Any) -> str | None:
    """An objection, unless all these kernels are usable."""
    usable = ws.kernels is not None and all(ws.kernels.best(name, precision, 1, **constants) for name in kernels)
    return None if usable else "it needs the Triton kernels"


def needs_matrix_units(ws: Workspace, *, mixed: bool) -> str | None:
    """An objection to a candidate that has torch multiply fp16 halves of fp32 values."""
    if ws.device.type != "cuda":
        return "it needs a GPU"
    return needs_precision(ws, mixed=mixed)


def needs_precision(ws: Workspace, *, mixed: bool) -> str | None:
    """An objection, unless the run's activations are fp32 and, if that is needed, it may round operands."""
    if mixed and not ws.mixed:
        return "it needs precision mixed"
    return None if ws.dtype == torch.float32 else "it needs fp32"
