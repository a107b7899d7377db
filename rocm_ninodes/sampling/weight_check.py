"""Whether the stored tensors that a kept weight was made from are still the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

_LANES = 1021
"""A prime, so that rows or columns of a weight that change places also change lanes."""


def checksum(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Sums of each tensor's bytes in lanes. It reads them once, and does not wait for the device."""
    sums = []
    for tensor in tensors:
        words = _words(tensor)
        rest = len(words) % _LANES
        if rest:
            sums.append(words[-rest:].clone())
        if len(words) > rest:
            sums.append(words[: len(words) - rest].view(-1, _LANES).sum(0))
    return sums


def are_equal(sums: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether two checksums are of the same bytes."""
    kinds = [[(part.shape, part.dtype, part.device) for part in side] for side in (sums, others)]
    return kinds[0] == kinds[1] and all(map(torch.equal, sums, others))


def _words(tensor: Tensor) -> Tensor:
    """A flat view in 64-bit integers, or in bytes where the tensor's size or place does not allow that."""
    data = tensor.reshape(-1).view(torch.uint8)
    fits = len(data) % 8 == 0 and data.storage_offset() % 8 == 0
    return data.view(torch.int64) if fits else data
