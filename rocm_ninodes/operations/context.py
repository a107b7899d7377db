"""What an operation needs besides its operands: a device, a precision, scratch memory and a way to choose."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeVar

import torch

from ..device.pace import Pace
from ..kernels.launch import Kernels
from ..policy import MIXED, dtype_name
from ..store import Store
from ..tuning.tuner import Tuner
from .buffers import Buffers

META = torch.device("meta")
_CHUNK_VALUES = 1 << 26
_MOST_VALUES = 1 << 29
"""In one block, so that offsets within it fit 32 bits."""
_Result = TypeVar("_Result")


class Cost(NamedTuple):
    """What one piece of work takes. Sizes count values of the run's dtype."""

    flops: float = 0
    slots: Mapping[str, int] = {}
    """The buffers that it asks for."""
    loose: float = 0
    """The most that it allocates besides."""


_FREE = Cost()


@dataclass(frozen=True)
class Tiling:
    """How much one operation may touch."""

    tile: int
    """No block has more than tile * tile pixels."""
    block_values: int
    """The pixels times channels that a block should have."""
    attention_values: int
    """The attention scores that may exist at once."""
    frames: int = 4
    """The frames of a video that go through a full-size layer together."""
    weight_values: int = 1 << 23
    """A convolution with more weights is done a slice of its outputs at a time, because transforms multiply them."""
    lean: bool = False
    """Whether to give up all speed for memory: the smallest blocks, and only algorithms that transform nothing."""

    MIN_PIXELS = 56 * 56
    """Below this a block does too little arithmetic for each weight that it reads."""

    def pixels(self, channels: int, reach: int = 1, weights: int = 0) -> int:
        """The pixels in one block of a layer, for an algorithm that takes `reach` times the usual values.

        Every block reads all of a layer's `weights`, so a block should be no smaller than they are.
        """
        values = min(max(reach * self.block_values, 0 if self.lean else weights), _MOST_VALUES)
        return min(self.tile**2, max(self.MIN_PIXELS // (16 if self.lean else 1), values // channels))

    def chunk(self, frame_values: int) -> int:
        """The frames that go through a layer together, where their size is known: fewer large ones, or more small."""
        return max(1, min(2 * self.frames**2, self.frames * _CHUNK_VALUES // frame_values))


class Tally:
    """What the operations of a context have done so far."""

    def __init__(self) -> None:
        self.work = 0.0
        """Floating-point operations, counted as direct convolutions."""
        self.coarse_work = 0.0
        """The part of `work` that convolutions have done with fp16 operands."""
        self.algorithms: Counter[str] = Counter()
        """How many convolutions each algorithm ran."""
        self.products: Counter[str] = Counter()
        """How often each candidate for a matrix product was chosen."""


@dataclass
class Context:
    """The setting of one run's operations. On the meta device they compute nothing, and count memory and work."""

    device: torch.device
    dtype: torch.dtype
    tiling: Tiling
    _: KW_ONLY
    store: Store | None = None
    """Race results. Without a store nothing races."""
    kernels: Kernels | None = None
    mixed: bool = False
    """Whether operands may be rounded to fp16. The dtype is then fp32."""
    algorithm: str | None = None
    product: str | None = None
    """These two name a convolution and a matrix product to use wherever they apply, in place of the races' choice."""
    whole_work: float = 0.0
    """The floating-point operations of the whole run, if they are known. They pay for its races."""
    planned_for: str = "cpu"
    """On the meta device, the kind of device that the run is planned for."""
    on_work: Callable[[float], None] = lambda done: None
    """Called after every block with the work done so far. It may raise to stop the run."""

    def __post_init__(self) -> None:
        own = weakref.proxy(self)  # a cycle would keep the buffers until Python's next collection
        self.tuner = Tuner(self.store, self.device, lambda: own.checkpoint())
        self.buffers = Buffers(self.device, self.dtype)
        self.tally = Tally()
        self._pace = Pace(self.device)

    @property
    def precision(self) -> str:
        """As the `precision` input spells it."""
        return MIXED if self.mixed else dtype_name(self.dtype)

    @property
    def rounds(self) -> bool:
        """Whether `mixed` is left to `cpu/rounding.py`."""
        return self.mixed and self.device.type == "cpu"

    @property
    def on_gpu(self) -> bool:
        """Whether the run is on one, or is planned for one."""
        return (self.planned_for if self.dry else self.device.type) != "cpu"

    @property
    def halves(self) -> float:
        """The memory that the fp16 halves of one value may take, in values."""
        return 1.5 if self.mixed or (self.on_gpu and self.dtype == torch.float32) else 0

    @property
    def dry(self) -> bool:
        """Whether this run only counts."""
        return self.device == META

    def perform(self, work: Callable[[], _Result], cost: Cost = _FREE) -> _Result | None:
        """Do a piece of work, which reports its own progress. On the meta device, count its cost in its place."""
        if not self.dry:
            return work()
        for slot, count in cost.slots.items():
            self.buffers.get(slot, (count,))
        self.buffers.reserve(cost.loose)
        self.advance(cost.flops)
        return None

    def advance(self, flops: float) -> None:
        """Record finished work, and give the caller a chance to cancel."""
        self.tally.work += flops
        self._pace.queued(self.tally.work)
        self.checkpoint()

    def checkpoint(self) -> None:
        """Give the caller a chance to cancel."""
        self.on_work(self.tally.work)
