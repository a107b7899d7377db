"""Why a candidate cannot run in a workspace. Each returns the reason, or None."""

import torch

from ..device import halves
from .workspace import Workspace


def no_kernels(ws: Workspace, precision: str, *kernels: str, rank: int = 0, **constants: int) -> str | None:
    """Unless all these kernels are usable, and the last has a tile setting of that rank."""
    if ws.kernels is None or not all(ws.kernels.ranked(name, precision, **constants) for name in kernels):
        return "it needs our kernels"
    return None if rank < len(ws.kernels.ranked(kernels[-1], precision, **constants)) else "it has no such tiles"


def no_matrix_units(ws: Workspace, *, mixed: bool) -> str | None:
    """For a candidate that has torch multiply fp16 halves of fp32 values."""
    if ws.device.type != "cuda":
        return "it needs a GPU"
    if objection := other_precision(ws, mixed=mixed):
        return objection
    return None if halves.can_multiply(ws.device) else "this torch cannot sum 16-bit products in fp32"


def other_precision(ws: Workspace, *, mixed: bool) -> str | None:
    """Unless the run's activations are fp32 and, if that is needed, it may round operands."""
    if mixed and not ws.mixed:
        return "it needs precision mixed"
    return None if ws.dtype == torch.float32 else "it needs fp32"
