"""Scratch memory in named slots, and the most of it that has been in use."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..device.huge_pages import ask_for_huge_pages


class Buffers:
    """Fresh memory costs page faults on every layer, so a slot keeps its tensor from one use to the next."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.slots: dict[str, Tensor] = {}
        self.peak_bytes = 0
        """The most that the buffers, and one layer's own tensors, have taken together."""
        self._device = device
        self._dtype = dtype
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def get(self, slot: str, shape: Sequence[int], *, shrink: bool = False) -> Tensor:
        """An uninitialised tensor, which takes the place of what the slot held.

        A slot only grows, unless it may `shrink`, as that of the transformed filters always may.
        """
        count = math.prod(shape)
        held = self.slots[slot].numel() if slot in self.slots else -1
        if held < count or ((shrink or slot == "filters") and held > 2 * count):
            self.slots.pop(slot, None)
            self.slots[slot] = self.allocate(count)
        return self.slots[slot][:count].view(*shape)

    def allocate(self, count: int) -> Tensor:
        """A new flat tensor. It counts until it is freed, which may be long after a larger one has taken its slot."""
        buffer = torch.empty(count, dtype=self._dtype, device=self._device)
        ask_for_huge_pages(buffer)
        self._alive.add(buffer.untyped_storage())
        self.reserve(0)
        return buffer

    def reserve(self, values: float) -> None:
        """Count values that a layer allocates outside the slots, for as long as it runs."""
        held = sum(storage.nbytes() for storage in self._alive)
        self.peak_bytes = max(self.peak_bytes, held + int(values) * self._dtype.itemsize)

    def release(self, *slots: str) -> None:
        """Drop these slots, or all of them, even if a traceback keeps their owner alive."""
        for slot in slots or list(self.slots):
            self.slots.pop(slot, None)
