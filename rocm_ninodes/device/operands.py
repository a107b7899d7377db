"""The tensors among an operator's arguments, for code that sees every operator. Torch's pytree is too slow for that."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

READS = ("_local_scalar_dense", "equal", "nonzero")
"""The operators whose result Python reads, for which it waits on a GPU."""


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Also those in lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def stored_bytes(tensor: Tensor) -> int:
    """The bytes behind a tensor, without the repeats of a broadcast or of overlapping windows."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor.numel() * tensor.element_size()
    steps = list(zip(tensor.shape, tensor.stride(), strict=True))
    reach = 1 + sum((size - 1) * stride for size, stride in steps)
    return min(reach, math.prod(size for size, stride in steps if stride)) * tensor.element_size()
