"""What one run of a network works with: its weights, its buffers and its progress."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..kernels.launch import Kernels
from ..store import Store

META = torch.device("meta")
_ACTIVATIONS = ("first", "second", "third")
_SYNC_FLOPS = 2e11
"""A GPU gets about this much work ahead of us, so that Cancel does not wait for a long queue."""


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

    MIN_PIXELS = 56 * 56
    """Below this a block does too little arithmetic for each weight that it reads."""

    def pixels(self, channels: int) -> int:
        """The pixels in one block of a layer."""
        return min(self.tile**2, max(self.MIN_PIXELS, self.block_values // channels))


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

    work: float = 0.0
    """Floating-point operations so far, counted as direct convolutions."""
    algorithms: Counter[str] = field(default_factory=Counter)
    """How many convolutions each algorithm ran."""
    names_read: set[str] = field(default_factory=set)
    _buffers: dict[str, Tensor] = field(default_factory=dict)
    peak_bytes: int = 0
    """The most that the buffers, and one layer's own tensors, have taken together."""
    _synced: float = 0.0

    @property
    def dry(self) -> bool:
        """Whether this run only counts."""
        return self.device == META

    def weight(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A weight on the run's device, in the run's dtype unless another is given."""
        if name not in self.weights:
            raise UnsupportedError(f"it has no weight {name}")
        self.names_read.add(name)
        return self.weights[name].to(self.device, dtype or self.dtype)

    def buffer(self, slot: str, shape: Sequence[int], *, shrink: bool = False) -> Tensor:
        """An uninitialised tensor in a named slot. It takes the place of what the slot held.

        Fresh memory costs page faults on every layer, so a slot is kept. It only grows, unless it may `shrink`.
        """
        count = math.prod(shape)
        held = self._buffers[slot].numel() if slot in self._buffers else -1
        if held < count or (shrink and held > 2 * count):
            self._buffers.pop(slot, None)
            self._buffers[slot] = torch.empty(count, dtype=self.dtype, device=self.device)
            self.reserve(0)
        return self._buffers[slot][:count].view(*shape)

    def spare(self, shape: Sequence[int], *busy: Tensor) -> Tensor:
        """A buffer in the first activation slot that holds none of `busy`."""
        storages = [tensor.untyped_storage() for tensor in busy]
        taken = [
            slot for slot in _ACTIVATIONS if slot in self._buffers and self._buffers[slot].untyped_storage() in storages
        ]
        return self.buffer(next(slot for slot in _ACTIVATIONS if slot not in taken), shape)

    def count(self, pattern: str) -> int:
        """How many weights are named `pattern.format(0)`, `pattern.format(1)` and so on."""
        return next(index for index in range(len(self.weights) + 1) if pattern.format(index) not in self.weights)

    def admit(self, frames: Tensor) -> Tensor:
        """Frames of the run's input, `[T, H, W, C]`, prepared and copied into an activation slot."""
        out = self.spare(frames.shape)
        return out if self.dry else out.copy_(self.prepare(frames) if self.prepare else frames)

    def compact(self, x: Tensor) -> Tensor:
        """`x` in a slot of its own size. Every other buffer is dropped, for a network whose layers get smaller."""
        out = torch.empty(x.shape, dtype=x.dtype, device=META) if self.dry else x.clone()
        self.reserve(out.numel())
        self._buffers = {_ACTIVATIONS[0]: out.view(-1)}
        return out

    def reserve(self, values: float) -> None:
        """Count values that a layer allocates outside the slots, for as long as it runs."""
        held = sum(buffer.numel() for buffer in self._buffers.values())
        self.peak_bytes = max(self.peak_bytes, (held + int(values)) * self.dtype.itemsize)

    def advance(self, flops: float) -> None:
        """Record finished work, and give the caller a chance to cancel."""
        self.work += flops
        if self.device.type == "cuda" and self.work - self._synced > _SYNC_FLOPS:
            torch.cuda.synchronize(self.device)
            self._synced = self.work
        self.on_work(self.work)

    def release(self, *slots: str) -> None:
        """Drop these buffers, or all of them, even if a traceback keeps this workspace alive."""
        for slot in slots or list(self._buffers):
            self._buffers.pop(slot, None)
