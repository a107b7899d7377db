"""What an operation would take on gfx1151, on paper. Nothing here was measured by us.

An operation takes the longer of its arithmetic and its traffic, plus a launch. Every byte that it reads or writes is
counted once and at the memory's rate, so a cache neither helps nor fails.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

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


def kernel_step(name: str, arguments: Mapping[str, Any]) -> Step:
    """That of one of our kernels, from its arguments and constants. Lanes that a tile leaves idle are paid for."""
    return Step(name, *_KERNELS[name](SimpleNamespace(**arguments)))


def _padded(count: int, tile: int) -> int:
    return math.ceil(count / tile) * tile


def _matmul(k: Any) -> tuple[float, float, int]:
    frames = k.rows + (k.taps - 1) * k.a_frame // k.a_row
    moved = k.b.nbytes + 4 * len(k.b) * (frames * k.channels + k.rows * k.outputs)
    tiles = len(k.b) * _padded(k.rows, k.ROWS) * _padded(k.outputs, k.OUTPUTS)
    return moved, 2 * tiles * k.channels * k.taps * (3 if k.SPLIT else 1), 2


def _staged_conv(k: Any) -> tuple[float, float, int]:
    written = len(k.out) * k.rows * k.across * 4**k.zoom * (1 + k.PAIRED) * k.outputs * k.out.itemsize
    flops = 2 * len(k.out) * _padded(k.rows * k.across, k.PIXELS) * k.filters.numel()
    return k.staged.nbytes + k.filters.nbytes + written * (1 + k.add), flops, 2


def _stage(k: Any) -> tuple[float, float, int]:
    values = len(k.x) * k.columns * k.channels * (2 * k.groups + 2 if k.PAIRED else k.groups)
    return values * k.x.itemsize + k.staged.nbytes, 12 * values, 4


_KERNELS: dict[str, Callable[[Any], tuple[float, float, int]]] = {
    "winograd_input": lambda k: (k.v.nbytes + 4 * len(k.v) * k.step**2 * k.channels, 46 * k.v.numel(), 4),
    "winograd_output": lambda k: (k.m.nbytes + 4 * len(k.m) * 36 * k.channels * (1 + k.add), 34 * k.m.numel(), 4),
    "matmul": _matmul,
    "moments": lambda k: (k.x.nbytes + k.found.nbytes, 5 * k.x.numel(), 4),
    "norm_terms": lambda k: (2 * k.found.nbytes, 0, 4),
    "stage": _stage,
    "pack_filters": lambda k: (k.weight.nbytes + k.packed.nbytes, 18 * k.packed.numel(), 4),
    "staged_conv": _staged_conv,
}
