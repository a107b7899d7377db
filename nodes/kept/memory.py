"""Giving the memory of kept weights back: when ComfyUI asks, when the machine fills, and when it is idle."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.sampling.weight_cache import WeightCache, headroom
from ..host.memory import Listing
from ..host.server import waiting_jobs

IDLE_SECONDS = 120.0
"""With an empty queue, after which kept weights are freed."""
_POLL_SECONDS = 0.2


class _Holding:
    """The kept weights of one device."""

    def __init__(self, device: torch.device) -> None:
        self.cache = WeightCache()
        self.listing = Listing(device, self.cache.held, partial(give_back, device))
        self.in_use = threading.Event()
        """Set while a run uses the weights. Each run has an event of its own."""
        self.has_expired = False
        """Whether they are to go as soon as that run has ended."""


_holdings: dict[torch.device, _Holding] = {}


def cache_on(device: torch.device) -> WeightCache:
    """The same one for the life of the process."""
    if device not in _holdings:
        _holdings[device] = _Holding(device)
    return _holdings[device].cache


def give_back(device: torch.device, wanted: float) -> int:
    """Free at least this many bytes, or all that are kept. Returns how many."""
    freed = cache_on(device).evict(wanted) if device in _holdings else 0
    if freed and device.type == "cuda":
        torch.cuda.empty_cache()
    return freed


def relieve(device: torch.device, coming: float = 0) -> int:
    """Free what keeps the memory within its budget, once another `coming` bytes are taken. Returns how many."""
    holds = device in _holdings and cache_on(device).entries
    return give_back(device, coming - headroom(describe(device))) if holds else 0


def expire() -> None:
    """Free all kept weights: now, or at the end of the run that uses them."""
    for device, holding in list(_holdings.items()):
        holding.has_expired = True
        if not holding.in_use.is_set():
            give_back(device, math.inf)


@contextmanager
def accounted(device: torch.device) -> Iterator[None]:
    """For a block in which weights are kept. From its start, ComfyUI lists them, and the free memory is watched."""
    cache = cache_on(device)
    holding = _holdings[device]
    holding.listing.enlist()
    holding.has_expired = False
    in_use = holding.in_use = threading.Event()
    in_use.set()
    threading.Thread(target=_watch, args=(device, in_use), name="rocm-ninodes-kept", daemon=True).start()
    try:
        yield
    finally:
        in_use.clear()
        if holding.has_expired:
            give_back(device, math.inf)
        if cache.entries:
            holding.listing.enlist()  # it may have been unloaded meanwhile, and filled again


def _watch(device: torch.device, in_use: threading.Event) -> None:
    """Loaders, other packs' nodes and other programs take memory without asking ComfyUI."""
    busy_at = time.monotonic()
    while _holdings[device].in_use is in_use and (in_use.is_set() or cache_on(device).entries):
        if in_use.is_set() or waiting_jobs():
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= IDLE_SECONDS:
            give_back(device, math.inf)
        relieve(device)
        time.sleep(_POLL_SECONDS)
