"""Fused linear and fused attention as torch's operators, which a compiled graph can hold.

The race, and the way back to torch, lie inside an operator, so no result changes a graph. An operator asks the run
that is under way. Outside of one it is torch's own function.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Handler = ContextVar[Callable[..., Tensor | None]]
"""It holds what a run does with an operator's arguments. That gives None for a call which it leaves to torch."""
MULTIPLYING: Handler = ContextVar("multiplying", default=lambda *given: None)
ATTENDING: Handler = ContextVar("attending", default=lambda *given: None)
_NAMESPACE = f"rocm_ninodes_{zlib.crc32(__name__.encode()):08x}"
"""One process may import the pack under two names, and each copy has runs of its own."""


@contextmanager
def serving(mode: TorchFunctionMode, handler: Handler, function: Callable[..., Tensor | None]) -> Iterator[None]:
    """Within this block the mode is on, and the operators that it leaves in graphs come to `function`."""
    token = handler.set(function)
    try:
        with mode:
            yield
    finally:
        handler.reset(token)


def may_stand_in(x: Tensor, *others: Tensor | None) -> bool:
    """Whether an operator may take a call on these tensors. It is asked while a graph is traced."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
        return False
    alike = all(other is None or other.dtype == x.dtype for other in others)
    return alike and x.dtype in (torch.float16, torch.bfloat16)


def is_plain(tensor: Tensor | None) -> bool:
    """Whether it is absent, or a tensor of no special kind."""
    return tensor is None or (type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested)


@torch.library.custom_op(
    f"{_NAMESPACE}::fused_linear", mutates_args=(), schema="(Tensor x, Tensor weight, Tensor? bias) -> Tensor"
)
def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, with a contiguous result."""
    with torch._C.DisableTorchFunction():
        result = MULTIPLYING.get()(x, weight, bias)
        return (functional.linear(x, weight, bias) if result is None else result).contiguous()


@fused_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@torch.library.custom_op(
    f"{_NAMESPACE}::fused_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool enable_gqa) -> Tensor",
)
def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, enable_gqa: bool
) -> Tensor:
    """Torch's attention on `[B, heads, L, D]`, with a contiguous result `[B, L, heads, D]`."""
    with torch._C.DisableTorchFunction():
        result = ATTENDING.get()(q, k, v, mask, scale, enable_gqa)
        if result is None:
            result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
        return result.transpose(1, 2).contiguous()


@fused_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, enable_gqa: bool) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
