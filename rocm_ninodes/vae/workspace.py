"""What one run of a network works with: the context of its operations, its weights and its activations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..operations.context import Context

_ACTIVATIONS = ("first", "second", "third")


@dataclass
class Workspace(Context):
    """A context with a network's weights. Activations take turns in three of its slots."""

    weights: Mapping[str, Tensor]
    prepare: Callable[[Tensor], Tensor] | None = None
    """Applied to the input a few frames at a time, so that a clip is never copied whole."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.names_read: set[str] = set()
        self._shapes: dict[str, torch.Size] = {}

    def weight(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A weight on the run's device, in the run's dtype unless another is given."""
        if name not in self.weights:
            raise UnsupportedError(f"it has no weight {name}")
        self.names_read.add(name)
        return self.weights[name].to(self.device, dtype or self.dtype)

    def spare(self, shape: Sequence[int], *busy: Tensor) -> Tensor:
        """A buffer in the first activation slot that holds none of `busy`."""
        storages = [tensor.untyped_storage() for tensor in busy]
        taken = [
            slot
            for slot in _ACTIVATIONS
            if slot in self.buffers.slots and self.buffers.slots[slot].untyped_storage() in storages
        ]
        return self.buffers.get(next(slot for slot in _ACTIVATIONS if slot not in taken), shape)

    def count(self, pattern: str, start: int = 0, step: int = 1) -> int:
        """How many weights are named `pattern.format(start)`, `pattern.format(start + step)` and so on."""
        return next(n for n in range(len(self.weights) + 1) if pattern.format(start + n * step) not in self.weights)

    def shape(self, name: str) -> torch.Size:
        """The shape of a weight."""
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
        out = self.buffers.allocate(x.numel()).view(x.shape)
        self.perform(lambda: out.copy_(x))
        self.buffers.slots = {_ACTIVATIONS[0]: out.view(-1)}
        return out

    def release_all_but(self, slot: str) -> None:
        """Drop every other buffer, between two parts of a network whose sizes differ."""
        self.buffers.slots = {slot: self.buffers.slots[slot]}
