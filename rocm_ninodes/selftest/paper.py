"""What an operation would take on gfx1151, on paper. Nothing here was measured by us.

An operation takes the longer of its arithmetic and its traffic, plus a launch. Every byte that it reads or writes is
counted once and at the memory's rate, so a cache neither helps nor fails.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_strided
from torch.utils._python_dispatch import TorchDispatchMode

from ..device.operands import READS, stored_bytes, tensors_in
from ..device.rates import Rates
from ..kernels.operation import Variant
from ..operations.attention.rewrites import as_stock_lays_out

RATES = Rates()
"""`benchmarks.models` may put an owner's in their place."""
LAUNCH = 10e-6
ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "baddbmm_")
_KERNEL_RATES = {"attention": "fused_attention", "linear": "fused_linear", "fp8_linear": "fused_linear"}
_WRITE_ONLY = ("copy_", "zero_", "fill_", "new_zeros", "new_full", "zeros_like")


class Step(NamedTuple):
    """One launch."""

    name: str
    moved: float
    flops: float = 0
    rate: str = "fp32"
    """The field of `Rates` that its arithmetic runs at."""

    @property
    def seconds(self) -> float:
        """On paper."""
        return LAUNCH + max(self.moved / RATES.bandwidth, self.flops / float(getattr(RATES, self.rate)))


class PaperClock(TorchDispatchMode):
    """Adds up what torch's operators on a device would take."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.seconds, self._kind = 0.0, device.type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if decomposes(func) and func is not ATTENTION:
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        if {tensor.device.type for tensor in tensors_in((*args, result)) if tensor.ndim} == {self._kind}:
            self.seconds += sum(step.seconds for step in steps_of(func, args, kwargs, result))
        return result


@cache
def decomposes(func: Any) -> bool:
    """Whether an operator is only others in a row, and a GPU has no one kernel for it."""
    fused = "upsample" in func.__name__ or func.__name__.startswith("_fused_rms_norm.")
    return func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE) and not fused


def steps_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> list[Step]:
    """Those of one torch operator."""
    name = func.__name__.split(".")[0]
    if func.is_view or func.namespace == "prim" or "empty" in name or name in (*READS, "_unsafe_view", "detach_"):
        return []
    return _attention_steps(*args[:3]) if func is ATTENTION else _torch_steps(name, args, kwargs, result)


def _torch_steps(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> list[Step]:
    """Without MIOpen, a convolution writes its unfolded input and a GEMM reads it."""
    overwrites = name in _WRITE_ONLY or kwargs.get("beta") == 0
    given = (args[overwrites:], [value for key, value in kwargs.items() if key != "out"], result)
    moved = sum(stored_bytes(tensor) for tensor in tensors_in(given))
    if name in _PRODUCTS:
        left = [argument for argument in args if isinstance(argument, Tensor)][-2]
        rate = _rate(left, "linear" if name in ("mm", "addmm") else "product")
        return [Step(name, moved, 2 * result.numel() * left.shape[-1], rate)]
    if name == "embedding":  # it reads only the rows that it returns
        return [Step(name, 2 * result.nbytes)]
    if name != "convolution":
        return [Step(name, moved)]
    x, weight = args[:2]
    flops, unfolded = 2 * result.numel() * weight[0].numel(), weight[0].nbytes * result[:, 0].numel()
    if math.prod(weight.shape[2:]) == 1:
        return [Step(name, moved, flops, _rate(x, "product"))]
    return [Step("unfold", x.nbytes + unfolded), Step(name, moved - x.nbytes + unfolded, flops, _rate(x, "product"))]


def _attention_steps(q: Tensor, k: Tensor, v: Tensor) -> list[Step]:
    """Those of torch's attention. Today's ComfyUI first copies long strided keys, so here every host does."""
    laid_out = as_stock_lays_out(*(empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (k, v)))
    copies = [
        Step("clone", 2 * x.nbytes) for x, new in zip((k, v), laid_out, strict=True) if x.stride() != new.stride()
    ]
    flops = 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    return [*copies, Step("sdpa", 2 * q.nbytes + k.nbytes + v.nbytes, flops, _rate(q, "stock_attention"))]


def kernel_step(variant: Variant, arguments: Mapping[str, Any]) -> Step:
    """That of one of our kernels."""
    name, (moved, flops, operand_bytes) = variant.operation.name, variant.work(arguments)
    in_16_bits = _KERNEL_RATES.get(name, "fused_convolution")
    return Step(name, moved, flops, in_16_bits if operand_bytes == 2 else "fp32")


def _rate(operand: Tensor, in_16_bits: str) -> str:
    return "fp32" if operand.itemsize > 2 else in_16_bits
