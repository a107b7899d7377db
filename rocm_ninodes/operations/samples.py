"""Choosing a layer's candidate by a race on a sample of noise."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels.ops import VAE_OPERATIONS
from ..policy import dtype_name
from ..tuning.budget import can_pay
from ..tuning.candidates import Candidate, applicable
from ..tuning.tuner import Race, forced_kernel
from .context import Context

_LEAST_EDGE = 48
"""A layer with fewer pixels than this squared is not worth a race."""
NARROW_CHANNELS, NARROW_EDGE = 128, 96
"""The most that a narrow sample has."""
_RUNS = 200
"""A race costs about 50 samples at stock's speed. A network has so many kinds of layer that each may take a quarter."""
_GPU_SAMPLE_VALUES = 128 * 192**2
_SAMPLE_STEP = 12
"""Two of Winograd's tiles, so that the source of an upsampled sample holds whole ones."""
_Candidate = TypeVar("_Candidate", bound=Candidate[Any])


class Sample(NamedTuple):
    """A square piece of a layer, on which its candidates race."""

    layer: str
    """The kind and shape of the layer."""
    prepare: Callable[[Any], Callable[[], Tensor]]
    edge: int
    flops: float = 0


def choose(
    context: Context,
    candidates: Sequence[_Candidate],
    case: Sequence[object],
    pixels: int,
    sample: Sample,
    narrow: Sample | None = None,
    wanted: str | None = None,
) -> _Candidate:
    """The candidate for `pixels` of work in a kind of layer, raced on a sample of that layer.

    Where this run cannot pay for that race, a `narrow` sample stands for all layers that are alike.
    """
    layer = sample.layer
    kernels = ""
    if context.kernels and applicable([candidate for candidate in candidates if candidate.kernel], *case):
        kernels = f" with kernels {context.kernels.identity(VAE_OPERATIONS)}"
        if wanted is None and context.kernels.forced:
            wanted = forced_kernel(candidates, *case)
    if context.store is None or pixels < min(sample.edge, _LEAST_EDGE) ** 2:
        return context.tuner.choose(layer, candidates, case, None, wanted)
    precision = context.precision if context.on_gpu else dtype_name(context.dtype)  # a CPU has the same field
    key = f"{layer}{kernels} {precision} on {sample.edge} px"
    if narrow and not (context.store.get(key) or can_pay(_RUNS * sample.flops, context.whole_work, context.device)):
        names = ", ".join(candidate.name for candidate in applicable(candidates, *case))
        key = f"{narrow.layer}{kernels} {precision} on {narrow.edge} px, among {names}"
        sample = narrow
    return context.tuner.choose(layer, candidates, case, Race(key, sample.prepare, pixels / sample.edge**2), wanted)


def sample_edge(context: Context, channels: int, most: int = 192) -> int:
    """For a race: large enough to keep the device busy and to outgrow a GPU's cache, and otherwise small."""
    edge = max(_LEAST_EDGE, min(most, math.isqrt(_GPU_SAMPLE_VALUES // channels))) if context.on_gpu else _LEAST_EDGE
    return max(1, min(edge, context.tiling.tile) // _SAMPLE_STEP) * _SAMPLE_STEP


def noise(context: Context, shape: Sequence[int]) -> Tensor:
    """The same values for every entrant of a race, drawn without touching torch's global generator."""
    generator = torch.Generator(context.device).manual_seed(0)
    return torch.rand(shape, generator=generator, dtype=context.dtype, device=context.device).sub_(0.5)
