"""fp32 values as fp16 operands, for matrix units that multiply 16-bit numbers and sum in fp32.

A tensor is divided by its *unit*, a power of two that is found on the device, so it can neither overflow nor vanish.
One half keeps 11 bits of each value. A *split* adds a second half for what the first rounded away, and then three
products (high by high, high by low and low by high) are as accurate as fp32.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import is_out_of_memory

_EXPONENT = 0x7F800000
_TOP = 12
"""A peak lands between 2**12 and 2**13, so sums of up to seven such values still fit fp16."""


class Peak(NamedTuple):
    """No value of a tensor is larger than `value * growth`. It may be a thousand times too high without harm."""

    value: Tensor
    """One fp32 number, on the device."""
    growth: float = 1.0


FindPeak = Callable[[], Peak]
"""It may cost a pass over a tensor, so it is called only where a peak is needed."""


def peak_of(*tensors: Tensor) -> Peak:
    """The largest magnitude in some fp32 tensors."""
    peaks = [torch.linalg.vector_norm(tensor, math.inf) for tensor in tensors]
    return Peak(peaks[0] if len(peaks) == 1 else torch.stack(peaks).amax())


def unit_of(peak: Peak) -> Tensor:
    """The power of two to divide by."""
    value = peak.value if peak.growth == 1 else peak.value * peak.growth
    bits = (value.view(torch.int32) & _EXPONENT).clamp_min_(_TOP + 1 << 23).sub_(_TOP << 23)
    return bits.view(torch.float32)


def operand(values: Tensor, unit: Tensor, *, split: bool, right: bool = False) -> Tensor:
    """`[..., C] -> [..., C]` in fp16; or with `split` `[..., 3C]`, so that one product of two sums all three."""
    out = values.new_empty((*values.shape[:-1], 3 if split else 1, values.shape[-1]), dtype=torch.float16)
    *others, high = out.unbind(-2)  # the small products come first, or a large sum would round them
    torch.div(values, unit, out=high)
    if split:  # high, -low, high on the left meet low, -high, high on the right
        low, again = others if right else others[::-1]
        torch.addcdiv(high, values, unit, value=-1, out=low)
        again.copy_(high)
        if right:
            out[..., :2, :].neg_()
    return out.flatten(-2)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`[G, N, C] @ [G, K, C]' -> [G, N, K]` in fp32, from fp16 operands. See `can_multiply`."""
    return torch.bmm(left, right.mT, out_dtype=torch.float32)


@cache
def can_multiply(device: torch.device) -> bool:
    """Whether this torch has `product` on a GPU. Builds for ROCm got it later than others, so it is tried."""
    matrix = torch.ones(1, 16, 16, dtype=torch.float16, device=device)
    try:
        return product(matrix, matrix).dtype == torch.float32
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        return False
