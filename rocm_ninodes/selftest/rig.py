"""What every check is given, and how it says that it does not apply or has found a wrong result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hardware import Hardware, describe
from ..kernels.launch import Kernels, kernels_for
from ..policy import DTYPES, MIXED
from ..race import is_close
from ..vae.workspace import Tiling, Workspace


class SkippedError(Exception):
    """The check does not apply to this machine. The message says why."""


class WrongError(Exception):
    """A result differs from its reference."""


@dataclass
class Rig:
    """The device under test."""

    device: torch.device
    size: str
    """"full", "small", or "auto" for full on a GPU."""

    @property
    def full(self) -> bool:
        """Whether timed work has its real size."""
        return self.size == "full" or (self.size == "auto" and self.device.type != "cpu")

    @cached_property
    def hardware(self) -> Hardware:
        """As it was at the start."""
        return describe(self.device)

    def kernels(self, precision: str) -> Kernels | None:
        """As the nodes would get them."""
        return kernels_for(self.hardware, self.device, DTYPES.get(precision, torch.float32), mixed=precision == MIXED)

    def workspace(self, precision: str, weights: Mapping[str, Tensor], *, kernels: bool) -> Workspace:
        """With tiles so small that a layer has several blocks."""
        ws = Workspace(weights, self.device, DTYPES.get(precision, torch.float32), Tiling(32, 1, 1 << 14))
        ws.kernels, ws.mixed = self.kernels(precision) if kernels else None, precision == MIXED
        return ws


class Check(NamedTuple):
    """`run` returns what it has measured, if anything."""

    name: str
    run: Callable[[Rig], dict[str, Any] | None]
    optional: bool = False
    """Whether it is of a candidate, which a race leaves out if this torch cannot run it."""


def expect_close(what: str, result: Tensor, expected: Tensor, rounding: torch.dtype) -> None:
    """Raise WrongError unless one operation's result is within a race's bound of a reference on the CPU."""
    if not is_close(result.cpu(), expected, rounding):
        error = (result.cpu().float() - expected).abs().max() / expected.abs().max()
        raise WrongError(f"{what} is off by {error:.1e} of its largest value")
