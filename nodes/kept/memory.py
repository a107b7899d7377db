"""Giving the memory of kept weights back: when ComfyUI asks, when the machine fills, and when it is idle."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.sampling.weight_cache import WeightCache, headroom
from .. import host

IDLE_SECONDS = 120.0
"""With an empty queue, after which kept weights are freed."""
_POLL_SECONDS = 0.2


class KeptWeights(nn.Module):
    """ComfyUI's log names a loaded model by its class."""

    def __init__(self) -> None:
        super().__init__()
        self.cache = WeightCache()
        self.in_use = threading.Event()
        """Set while a run uses the weights. Each run has an event of its own."""
        self.has_expired = False
        """Whether they are to go as soon as that run has ended."""


class _Patcher(ModelPatcher):
    """Other packs go through ComfyUI's loaded models, and expect a real patcher in each."""

    def model_size(self) -> int:
        return int(self.model.cache.held())

    loaded_size = model_size

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **options: Any) -> int:
        return give_back(self.load_device, memory_to_free)

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:
            give_back(self.load_device, math.inf)
        return self.model


class _FirstToGo(management.LoadedModel):
    """ComfyUI evicts first the model that has the most offloaded already."""

    def model_offloaded_memory(self) -> int:
        return 1 << 60

    def model_memory_required(self, device: torch.device) -> int:
        return 0


_patchers: dict[torch.device, _Patcher] = {}


def cache_on(device: torch.device) -> WeightCache:
    """The same one for the life of the process."""
    if device not in _patchers:
        _patchers[device] = _Patcher(KeptWeights(), device, device)
    cache: WeightCache = _patchers[device].model.cache
    return cache


def give_back(device: torch.device, wanted: float) -> int:
    """Free at least this many bytes, or all that are kept. Returns how many."""
    freed = cache_on(device).evict(wanted) if device in _patchers else 0
    if freed and device.type == "cuda":
        torch.cuda.empty_cache()
    return freed


def relieve(device: torch.device, coming: float = 0) -> int:
    """Free what keeps the memory within its budget, once another `coming` bytes are taken. Returns how many."""
    holds = device in _patchers and cache_on(device).entries
    return give_back(device, coming - headroom(describe(device))) if holds else 0


def expire() -> None:
    """Free all kept weights: now, or at the end of the run that uses them."""
    for device, patcher in list(_patchers.items()):
        patcher.model.has_expired = True
        if not patcher.model.in_use.is_set():
            give_back(device, math.inf)


@contextmanager
def accounted(device: torch.device) -> Iterator[None]:
    """For a block in which weights are kept. From its start, ComfyUI lists them, and the free memory is watched."""
    cache_on(device)
    patcher, in_use = _patchers[device], threading.Event()
    patcher.model.in_use = in_use
    in_use.set()
    patcher.model.has_expired = False
    _list(patcher)
    threading.Thread(target=_watch, args=(patcher, in_use), name="rocm-ninodes-kept", daemon=True).start()
    try:
        yield
    finally:
        in_use.clear()
        if patcher.model.has_expired:
            give_back(device, math.inf)
        if patcher.model.cache.entries:
            _list(patcher)  # it may have been unloaded meanwhile, and filled again


def _list(patcher: _Patcher) -> None:
    if all(loaded.model is not patcher for loaded in management.current_loaded_models):
        loaded = _FirstToGo(patcher)
        loaded.model_load()
        loaded.currently_used = False  # a ControlNet loads the used ones again
        management.current_loaded_models.append(loaded)


def _watch(patcher: _Patcher, in_use: threading.Event) -> None:
    """Loaders, other packs' nodes and other programs take memory without asking ComfyUI."""
    busy_at = time.monotonic()
    while patcher.model.in_use is in_use and (in_use.is_set() or patcher.model.cache.entries):
        if in_use.is_set() or host.waiting_jobs():
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= IDLE_SECONDS:
            give_back(patcher.load_device, math.inf)
        relieve(patcher.load_device)
        time.sleep(_POLL_SECONDS)
