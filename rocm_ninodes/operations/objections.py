"""Why a candidate cannot run in a context. Each returns the reason, or None."""

import torch

from ..device import halves
from .context import Context


def no_kernels(context: Context, precision: str, *kernels: str, rank: int = 0, **constants: int) -> str | None:
    """Unless all these kernels are usable, and the last has a tile setting of that rank."""
    if context.kernels is None or not all(context.kernels.ranked(name, precision, **constants) for name in kernels):
        return "it needs our kernels"
    return None if rank < len(context.kernels.ranked(kernels[-1], precision, **constants)) else "it has no such tiles"


def no_matrix_units(context: Context, *, mixed: bool) -> str | None:
    """For a candidate that has torch multiply fp16 halves of fp32 values."""
    if context.device.type != "cuda":
        return "it needs a GPU"
    if objection := other_precision(context, mixed=mixed):
        return objection
    return None if halves.can_multiply(context.device) else "this torch cannot sum 16-bit products in fp32"


def other_precision(context: Context, *, mixed: bool) -> str | None:
    """Unless the run's activations are fp32 and, if that is needed, it may round operands."""
    if mixed and not context.mixed:
        return "it needs precision mixed"
    return None if context.dtype == torch.float32 else "it needs fp32"
