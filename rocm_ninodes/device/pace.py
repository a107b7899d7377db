"""Keeping the host about half a second ahead of a GPU, so that progress is true and Cancel is quick."""

import time

import torch

from ..hardware import synchronize

SECONDS = 0.5
_FIRST_FLOPS = 1.25e13
"""About that long on gfx1151. Later stretches follow the rate that was seen."""


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a graph, where nothing may race or wait."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Pace:
    """Waits for the device once in every SECONDS of its work."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._allowed, self._done = device, _FIRST_FLOPS, 0.0
        self._since = self._due = time.perf_counter()

    def queued(self, work: float) -> None:
        """Note the floating-point operations that have been queued so far."""
        if self._device.type != "cuda" or work - self._done < self._allowed or is_capturing(self._device):
            return
        synchronize(self._device)
        now = time.perf_counter()
        self._due = max(self._due + SECONDS, now)  # a wait that came early lengthens the next stretch
        self._allowed = (work - self._done) / max(now - self._since, 1e-3) * (self._due + SECONDS - now)
        self._since, self._done = now, work
