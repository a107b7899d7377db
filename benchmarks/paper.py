"""What an operation would take on gfx1151, on paper. Nothing here was measured by us.

An operation takes the longer of its arithmetic and its traffic, plus a launch. Every byte that it reads or writes is
counted once and at the memory's rate, so a cache neither helps nor fails.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rocm_ninodes.kernels.operation import Variant
from rocm_ninodes.ledger.tracer import stored_bytes

BANDWIDTH = 212e9
FLOPS = {4: 3e12, 2: 25e12}
"""By the bytes of an operand. These and the bandwidth are what owners report."""
LAUNCH = 10e-6
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "baddbmm_")
_WRITE_ONLY = ("copy_", "zero_", "fill_", "new_zeros", "new_full", "zeros_like")


class Step(NamedTuple):
    """One launch."""

    name: str
    moved: float
    flops: float = 0
    operand_bytes: int = 4

    @property
    def seconds(self) -> float:
        """On paper."""
        return LAUNCH + max(self.moved / BANDWIDTH, self.flops / FLOPS.get(self.operand_bytes, FLOPS[4]))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Those among an operator's arguments. Torch's pytree is too slow to run for every simulated operator."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def torch_steps(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> list[Step]:
    """Those of one torch operator. Without MIOpen, a convolution writes its unfolded input and a GEMM reads it."""
    overwrites = name in _WRITE_ONLY or kwargs.get("beta") == 0
    given = (args[overwrites:], [value for key, value in kwargs.items() if key != "out"], result)
    moved = sum(stored_bytes(each) for each in tensors_in(given))
    if name in _PRODUCTS:
        left = [each for each in args if isinstance(each, Tensor)][-2]
        return [Step(name, moved, 2 * result.numel() * left.shape[-1], left.itemsize)]
    if name != "convolution":
        return [Step(name, moved)]
    x, weight = args[:2]
    flops, unfolded = 2 * result.numel() * weight[0].numel(), weight[0].nbytes * result[:, 0].numel()
    if math.prod(weight.shape[2:]) == 1:
        return [Step(name, moved, flops, x.itemsize)]
    return [Step("unfold", x.nbytes + unfolded), Step(name, moved - x.nbytes + unfolded, flops, x.itemsize)]


def kernel_step(variant: Variant, arguments: Mapping[str, Any]) -> Step:
    """That of one of our kernels."""
    return Step(variant.operation.name, *variant.work(arguments))
