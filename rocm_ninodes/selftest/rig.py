"""What every check is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..accuracy import error_of, is_close
from ..device.trials import WrongError
from ..hardware import Hardware, describe
from ..kernels.launch import Kernels, kernels_for
from ..operations.context import Tiling
from ..policy import DTYPES, MIXED
from ..vae.workspace import Workspace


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
        dtype = DTYPES.get(precision, torch.float32)
        own = self.kernels(precision) if kernels else None
        return Workspace(self.device, dtype, Tiling(32, 1, 1 << 14), weights, kernels=own, mixed=precision == MIXED)


class Check(NamedTuple):
    """`run` returns what it has measured, if anything."""

    name: str
    run: Callable[[Rig], dict[str, Any] | None]
    optional: bool = False
    """Whether it is of a candidate, which a race leaves out if this torch cannot run it."""
    trial_key: Callable[["Rig"], str] | None = None
    """Where the nodes look for its verdict."""


def expect_close(what: str, result: Tensor, expected: Tensor, rounding: torch.dtype) -> None:
    """Raise WrongError unless one operation's result is within a race's bound of a reference on the CPU."""
    if not is_close(result.cpu(), expected, rounding):
        error = error_of(result.cpu(), expected, 0).largest
        raise WrongError(f"{what} is off by {error:.1e} of its largest value")
