"""How a run will be tiled and what it will cost, worked out before anything is allocated."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

import torch

from ..errors import BudgetError, NinodesError
from ..log import size_text
from ..operations.context import META, Tiling
from ..policy import AUTO_TILES, MIXED, Policy, dtype_name
from ..records.journal import decision
from .delivery import transfer_bytes
from .networks import NETWORKS
from .workspace import Workspace

MIN_TILE = 32
_checkpoint: ContextVar[Callable[[], None]] = ContextVar("rocm_ninodes_planning", default=lambda: None)


@dataclass(frozen=True)
class Job:
    """What is to be computed."""

    network: str
    """A key in NETWORKS."""
    weights: tuple[tuple[str, tuple[int, ...]], ...]
    """Each weight's name and shape."""
    shape: tuple[int, ...]
    """The input, `[B, T, H, W, C]`."""
    dtype: torch.dtype
    output_dtype: torch.dtype
    device_kind: str
    mixed: bool = False
    """Whether operands may be rounded to fp16. `dtype` is then fp32."""

    @property
    def precision(self) -> str:
        """As the `precision` input spells it."""
        return MIXED if self.mixed else dtype_name(self.dtype)


@dataclass(frozen=True)
class Plan:
    """A job with its tiling, and the exact sizes that follow."""

    job: Job
    tiling: Tiling
    output_shape: tuple[int, ...]
    """`[B, T, H, W, K]`"""
    scratch_bytes: int
    """The most that the run holds on the device, without the weights and the output."""
    work: float
    """Floating-point operations, counted as direct convolutions."""

    @property
    def output_bytes(self) -> int:
        """The size of the result."""
        return math.prod(self.output_shape) * self.job.output_dtype.itemsize


def weight_shapes(weights: Mapping[str, torch.Tensor]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Weights as a Job describes them."""
    return tuple((name, tuple(weight.shape)) for name, weight in sorted(weights.items()))


@contextmanager
def cancellable(checkpoint: Callable[[], None]) -> Iterator[None]:
    """Planning a long clip takes seconds. Within this block it calls `checkpoint` often, which may raise."""
    token = _checkpoint.set(checkpoint)
    try:
        yield
    finally:
        _checkpoint.reset(token)


def check_tile_size(tile_size: int) -> None:
    """Raise unless a `tile_size` is 0 (automatic) or large enough to work with."""
    if tile_size and tile_size < MIN_TILE:
        raise NinodesError(f"tile_size is {tile_size}. Use 0 for an automatic size, or at least {MIN_TILE}.")


def best_plan(job: Job, policy: Policy, tile_size: int = 0) -> Plan:
    """The plan that would run if memory were no limit."""
    return _cost(job, next(tilings(job.device_kind, policy, tile_size)))


@decision("memory plan", lambda plan: (plan.tiling.tile, plan.output_shape))
def make_plan(job: Job, policy: Policy, tile_size: int = 0) -> Plan:
    """The fastest plan within the budget. A `tile_size` of 0 picks the tile from the policy's range.

    Raises BudgetError if no plan fits, and NinodesError if even the output does not.
    """
    return fitting_plan(job, policy, tile_size)


def fitting_plan(job: Job, policy: Policy, tile_size: int = 0) -> Plan:
    """As `make_plan`, for a part of a job, which a capture does not record."""
    for tiling in tilings(job.device_kind, policy, tile_size):
        plan = _cost(job, tiling)
        room = policy.room(plan.output_bytes)
        if plan.scratch_bytes <= room:
            return plan
    raise BudgetError(f"an exact {job.network} needs {size_text(plan.scratch_bytes)} and {size_text(room)} is free")


def tilings(device_kind: str, policy: Policy, tile_size: int = 0) -> Iterator[Tiling]:
    """From the fastest to the leanest."""
    check_tile_size(tile_size)
    tiles: Sequence[int] = [tile_size] if tile_size else AUTO_TILES
    on_cpu = device_kind == "cpu"
    for tile, shrink in [*((tile, 1) for tile in tiles), (tiles[-1], 2), (tiles[-1], 4)]:
        # A CPU is fastest on blocks that stay in its cache, a GPU on blocks that are large.
        edge = max(min(AUTO_TILES), min(tile, max(AUTO_TILES)) if on_cpu else tile) // shrink
        block, scores, weights = (0.75, 6, 1 << 23) if on_cpu else (32, 64, 1 << 25)
        yield Tiling(
            tile, int(block * edge**2), int(scores * edge**2 / policy.attention_margin), 4 // shrink, weights // shrink
        )
    yield Tiling(tile, 1, 1 << 16, 1, 1 << 18, lean=True)


@lru_cache(maxsize=32)
def _cost(job: Job, tiling: Tiling) -> Plan:
    """Run one batch item on the meta device, where the layers only count."""
    weights = {name: torch.empty(shape, device=META, dtype=job.dtype) for name, shape in job.weights}
    ws = Workspace(META, job.dtype, tiling, weights, mixed=job.mixed, planned_for=job.device_kind)
    ws.on_work = lambda done: _checkpoint.get()()
    chunks = [chunk.shape for chunk in NETWORKS[job.network].run(ws, torch.empty(job.shape[1:], device=META))]
    shape = (job.shape[0], sum(chunk[0] for chunk in chunks), *chunks[0][1:])
    sizes = (math.prod(size) * 4 for size in (job.shape, shape, max(chunks)))
    transfers = 0 if job.device_kind == "cpu" else transfer_bytes(*sizes)
    return Plan(job, tiling, shape, ws.buffers.peak_bytes + transfers, ws.tally.work * job.shape[0])
