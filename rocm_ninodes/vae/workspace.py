"""What one run of a network works with: its weights, its buffers and its progress."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..device.huge_pages import ask_for_huge_pages
from ..device.pace import Pace
from ..errors import UnsupportedError
from ..kernels.launch import Kernels
from ..kernels.ops import VAE_OPERATIONS
from ..policy import MIXED, dtype_name
from ..store import Store
from ..tuning.budget import can_pay
from ..tuning.candidates import Candidate, applicable
from ..tuning.tuner import Race, Tuner, forced_kernel

META = torch.device("meta")
_ACTIVATIONS = ("first", "second", "third")
_CHUNK_VALUES = 1 << 26
_MOST_VALUES = 1 << 29
"""In one block, so that offsets within it fit 32 bits."""
_LEAST_EDGE = 48
"""A layer with fewer pixels than this squared is not worth a race."""
NARROW_CHANNELS, NARROW_EDGE = 128, 96
"""The most that a narrow sample has."""
_RUNS = 100
"""A race costs as much as this many samples do at stock's speed, counting the slow candidates in fp32."""
_GPU_SAMPLE_VALUES = 128 * 192**2
_SAMPLE_STEP = 12
"""Two of Winograd's tiles, so that the source of an upsampled sample holds whole ones."""
_Result = TypeVar("_Result")
_Candidate = TypeVar("_Candidate", bound=Candidate[Any])


class Cost(NamedTuple):
    """What one piece of work takes. Sizes count values of the run's dtype."""

    flops: float = 0
    slots: Mapping[str, int] = {}
    """The buffers that it asks for."""
    loose: float = 0
    """The most that it allocates besides."""


_FREE = Cost()


class Sample(NamedTuple):
    """A square piece of a layer, on which its candidates race."""

    layer: str
    """The kind and shape of the layer."""
    prepare: Callable[[Any], Callable[[], Tensor]]
    edge: int
    flops: float = 0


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


@dataclass
class Workspace:
    """On the meta device the layers compute nothing, and only count their memory and work."""

    weights: Mapping[str, Tensor]
    device: torch.device
    dtype: torch.dtype
    tiling: Tiling
    store: Store | None = None
    """Race results. Without a store nothing races."""
    algorithm: str | None = None
    """The algorithm to use wherever it applies, in place of the race's choice."""
    kernels: Kernels | None = None
    on_work: Callable[[float], None] = lambda done: None
    """Called after every block with the work done so far. It may raise to stop the run."""
    prepare: Callable[[Tensor], Tensor] | None = None
    """Applied to the input a few frames at a time, so that a clip is never copied whole."""

    whole_work: float = 0.0
    """The floating-point operations of the whole run, if they are known. They pay for its races."""
    work: float = 0.0
    """Floating-point operations so far, counted as direct convolutions."""
    algorithms: Counter[str] = field(default_factory=Counter)
    """How many convolutions each algorithm ran."""
    names_read: set[str] = field(default_factory=set)
    _buffers: dict[str, Tensor] = field(default_factory=dict)
    peak_bytes: int = 0
    """The most that the buffers, and one layer's own tensors, have taken together."""
    _pace: Pace | None = None

    mixed: bool = False
    """Whether operands may be rounded to fp16. The dtype is then fp32."""
    product: str | None = None
    """As `algorithm`, for matrix products."""
    planned_for: str = "cpu"
    """On the meta device, the kind of device that the run is planned for."""
    products: Counter[str] = field(default_factory=Counter)
    """How often each candidate for a matrix product was chosen."""
    coarse_work: float = 0.0
    """The part of `work` that convolutions have done with fp16 operands."""

    _shapes: dict[str, torch.Size] = field(default_factory=dict)
    _alive: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)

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

    @cached_property
    def tuner(self) -> Tuner:
        """It knows why each candidate that did not run stood aside."""
        own = weakref.proxy(self)  # a cycle would keep the buffers until Python's next collection
        return Tuner(self.store, self.device, lambda: own.checkpoint())

    def choose(
        self,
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
        if self.kernels and applicable([candidate for candidate in candidates if candidate.kernel], *case):
            kernels = f" with kernels {self.kernels.identity(VAE_OPERATIONS)}"
            if wanted is None and self.kernels.forced:
                wanted = forced_kernel(candidates, *case)
        if self.store is None or pixels < min(sample.edge, _LEAST_EDGE) ** 2:
            return self.tuner.choose(layer, candidates, case, None, wanted)
        precision = self.precision if self.on_gpu else dtype_name(self.dtype)  # a CPU has the same field
        key = f"{layer}{kernels} {precision} on {sample.edge} px"
        if narrow and not (self.store.get(key) or can_pay(_RUNS * sample.flops, self.whole_work, self.device)):
            names = ", ".join(candidate.name for candidate in applicable(candidates, *case))
            key = f"{narrow.layer}{kernels} {precision} on {narrow.edge} px, among {names}"
            sample = narrow
        return self.tuner.choose(layer, candidates, case, Race(key, sample.prepare, pixels / sample.edge**2), wanted)

    def sample_edge(self, channels: int, most: int = 192) -> int:
        """For a race: large enough to keep the device busy and to outgrow a GPU's cache, and otherwise small."""
        edge = max(_LEAST_EDGE, min(most, math.isqrt(_GPU_SAMPLE_VALUES // channels))) if self.on_gpu else _LEAST_EDGE
        return max(1, min(edge, self.tiling.tile) // _SAMPLE_STEP) * _SAMPLE_STEP

    def noise(self, shape: Sequence[int]) -> Tensor:
        """The same values for every entrant of a race, drawn without touching torch's global generator."""
        generator = torch.Generator(self.device).manual_seed(0)
        return torch.rand(shape, generator=generator, dtype=self.dtype, device=self.device).sub_(0.5)

    def perform(self, work: Callable[[], _Result], cost: Cost = _FREE) -> _Result | None:
        """Do a piece of work, which reports its own progress. On the meta device, count its cost in its place."""
        if not self.dry:
            return work()
        for slot, count in cost.slots.items():
            self.buffer(slot, (count,))
        self.reserve(cost.loose)
        self.advance(cost.flops)
        return None

    def weight(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A weight on the run's device, in the run's dtype unless another is given."""
        if name not in self.weights:
            raise UnsupportedError(f"it has no weight {name}")
        self.names_read.add(name)
        return self.weights[name].to(self.device, dtype or self.dtype)

    def buffer(self, slot: str, shape: Sequence[int], *, shrink: bool = False) -> Tensor:
        """An uninitialised tensor in a named slot. It takes the place of what the slot held.

        Fresh memory costs page faults on every layer, so a slot is kept. It only grows, unless it may `shrink`,
        as that of the transformed filters always may.
        """
        count = math.prod(shape)
        held = self._buffers[slot].numel() if slot in self._buffers else -1
        if held < count or ((shrink or slot == "filters") and held > 2 * count):
            self._buffers.pop(slot, None)
            self._buffers[slot] = self._allocate(count)
        return self._buffers[slot][:count].view(*shape)

    def spare(self, shape: Sequence[int], *busy: Tensor) -> Tensor:
        """A buffer in the first activation slot that holds none of `busy`."""
        storages = [tensor.untyped_storage() for tensor in busy]
        taken = [
            slot for slot in _ACTIVATIONS if slot in self._buffers and self._buffers[slot].untyped_storage() in storages
        ]
        return self.buffer(next(slot for slot in _ACTIVATIONS if slot not in taken), shape)

    def count(self, pattern: str, start: int = 0, step: int = 1) -> int:
        """How many weights are named `pattern.format(start)`, `pattern.format(start + step)` and so on."""
        return next(n for n in range(len(self.weights) + 1) if pattern.format(start + n * step) not in self.weights)

    def shape(self, name: str) -> torch.Size:
        """Of a weight."""
        if name not in self._shapes:
            self._shapes[name] = self.weight(name).shape
        return self._shapes[name]

    def admit(self, frames: Tensor) -> Tensor:
        """Frames of the run's input, `[T, H, W, C]`, prepared and copied into an activation slot."""
        out = self.spare(frames.shape)
        self.perform(lambda: out.copy_(self.prepare(frames) if self.prepare else frames))
        return out

    def compact(self, x: Tensor) -> Tensor:
        """`x` in a slot of its own size. Every other buffer is dropped, for a network whose layers get smaller."""
        out = self._allocate(x.numel()).view(x.shape)
        self.perform(lambda: out.copy_(x))
        self._buffers = {_ACTIVATIONS[0]: out.view(-1)}
        return out

    def reserve(self, values: float) -> None:
        """Count values that a layer allocates outside the slots, for as long as it runs."""
        held = sum(storage.nbytes() for storage in self._alive)
        self.peak_bytes = max(self.peak_bytes, held + int(values) * self.dtype.itemsize)

    def _allocate(self, count: int) -> Tensor:
        """A buffer counts until it is freed, which may be long after a larger one has taken its slot."""
        buffer = torch.empty(count, dtype=self.dtype, device=self.device)
        ask_for_huge_pages(buffer)
        self._alive.add(buffer.untyped_storage())
        self.reserve(0)
        return buffer

    def advance(self, flops: float) -> None:
        """Record finished work, and give the caller a chance to cancel."""
        self.work += flops
        self._pace = self._pace or Pace(self.device)
        self._pace.queued(self.work)
        self.checkpoint()

    def checkpoint(self) -> None:
        """Give the caller a chance to cancel."""
        self.on_work(self.work)

    def release_all_but(self, slot: str) -> None:
        """Between two parts of a network whose sizes differ."""
        self._buffers = {slot: self._buffers[slot]}

    def release(self, *slots: str) -> None:
        """Drop these buffers, or all of them, even if a traceback keeps this workspace alive."""
        for slot in slots or list(self._buffers):
            self._buffers.pop(slot, None)
