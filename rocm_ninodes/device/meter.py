"""Time and peak memory of a block of work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from ..hardware import synchronize

_POLL_SECONDS = 0.02


@dataclass
class Reading:
    """Filled in when the measured block ends."""

    seconds: float = 0.0
    peak_bytes: int = 0
    """The most memory in use, above what was in use at the start."""


@contextmanager
def measure(device: torch.device) -> Iterator[Reading]:
    """Measure a block: torch's allocations on a CUDA or ROCm device, resident memory elsewhere.

    Memory is polled, because resetting torch's peak counters would disturb whoever else reads them.
    """
    in_use = _gauge(device)
    reading, done = Reading(), threading.Event()
    baseline, started = in_use(), time.perf_counter()

    def poll() -> None:
        while True:
            finished = done.wait(_POLL_SECONDS)
            reading.peak_bytes = max(reading.peak_bytes, in_use() - baseline)
            if finished:
                return

    poller = threading.Thread(target=poll, name="rocm-ninodes-meter", daemon=True)
    poller.start()
    try:
        yield reading
        synchronize(device)
    finally:
        reading.seconds = time.perf_counter() - started
        done.set()
        poller.join()


def _gauge(device: torch.device) -> Callable[[], int]:
    if device.type == "cuda":
        return lambda: torch.cuda.memory_allocated(device)
    process = psutil.Process()
    return lambda: process.memory_info().rss
