"""Noticing the first step of a run that holds NaN or infinity, without waiting for the device."""

from collections import deque

import torch
from torch import Tensor

from ..errors import NonFiniteError


class StepWatch:
    """On a CUDA or ROCm device a step's verdict is read once it has arrived by itself, usually a step later."""

    def __init__(self) -> None:
        self._pending: deque[tuple[str, Tensor, torch.cuda.Event | None]] = deque()
        self.steps = 0

    def note(self, label: str, tensor: Tensor, *, wait: bool = False) -> None:
        """Check a tensor. Raises NonFiniteError, with the label as its message, for the earliest bad one known."""
        self.steps += 1
        verdict, arrived = torch.isfinite(tensor).all(), None
        if verdict.is_cuda:
            verdict, arrived = verdict.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(tensor.device))
        self._pending.append((label, verdict, arrived))

        while self._pending:
            label, verdict, arrived = self._pending[0]
            if arrived is not None:
                if wait:
                    arrived.synchronize()
                elif not arrived.query():
                    return
            self._pending.popleft()
            if not verdict:
                raise NonFiniteError(label)
