"""Which way each attention call of a run takes, whether it comes through ComfyUI's override or straight to torch.

Calls of one signature are decided once.
In compiled code the override is stock's call, and torch's attention becomes our operator.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ...device.pace import is_capturing
from ...device.retries import Retry, is_kernel_failure, with_retries
from ...kernels.operation import ALIGNMENT
from ...kernels.ops.pack_keys import HEAD_SIZES
from ...policy import dtype_name
from ...tuning.tuner import Choice, Race, Tuner, forced_kernel
from .. import operators
from .fused import FusedAttention
from .rewrites import FUSED, REWRITES, STOCK, Attention, Call, Rewrite, bucket, in_torch

_ARGUMENTS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_DECIDING_OPTIONS = ("attn_precision", "skip_reshape", "skip_output_reshape")
_CALLS_PER_RUN = 1000
_MOST_SIGNATURES = 256
"""Another pack may hand over a new function with each call."""
_TORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention
DistinctRows = Callable[[Tensor], int | None]
"""Given a call's values: the rows up to the first of a prompt's padding, if the rest is known to repeat that one."""


class Declined(NamedTuple):
    """The largest call that the fused kernel did not do."""

    scores: int
    reason: str
    for_fp32: bool = False
    """Whether it would have suited the kernel in 16 bits."""


UNREACHED = Declined(0, "no attention call reached us")


@dataclass
class Router:
    """For one run."""

    tuner: Tuner
    fused: FusedAttention | None = None
    is_dense: Callable[[Attention], bool] = lambda attention: False
    """Whether an attention function is the host's plain one. Any other was chosen by somebody, and is not replaced."""
    distinct_rows: DistinctRows | None = None
    host: str = ""
    """Names the code that stock's way runs. A race against it holds for that code alone."""
    declined: Declined = UNREACHED
    busy: bool = False
    """Whether a dense call is under way, which must not be routed again as it reaches torch."""
    _choices: dict[object, tuple[Choice[Rewrite], bool]] = field(default_factory=dict)
    """By signature, with whether the call is dense."""

    def __post_init__(self) -> None:
        choices = self._choices
        self._retries = [Retry[Choice[Rewrite] | None](is_kernel_failure, lambda *_: choices.clear(), repeats=True)]

    def override(self, previous: Callable[..., Tensor] | None = None) -> Callable[..., Tensor]:
        """A value for ComfyUI's `optimized_attention_override`. A `previous` one goes first, and may call us."""
        if previous is None:
            return partial(self._from_host, self.distinct_rows)

        @lru_cache(8)
        def routed(attention: Attention) -> Attention:
            return wraps(attention)(lambda *args, **options: self._from_host(None, attention, *args, **options))

        def chained(attention: Attention, *args: Any, **options: Any) -> Tensor:
            return previous(attention if is_compiling() else routed(attention), *args, **options)

        return chained

    def attend(
        self,
        attention: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        options: Any,
        distinct: int | None = None,
    ) -> Tensor:
        """By the way that has won for calls like this one."""
        signature = attention, heads, distinct, _signature(q, k, v, options)
        known, dense = self._choices.get(signature) or (None, attention is in_torch or self.is_dense(attention))
        call = Call(attention, q, k, v, heads, options, distinct, self.fused, dense)

        def attempt(choice: "Choice[Rewrite] | None") -> Tensor:
            if choice is None and is_capturing(q.device):
                return STOCK.run(call)
            if choice is None:
                if len(self._choices) >= _MOST_SIGNATURES:
                    self._choices.clear()
                choice = self._decide(call)
                self._choices[signature] = choice, dense
            result = choice.candidate.run(call)
            self.tuner.count(choice)
            return result

        was_busy = self.busy
        self.busy = was_busy or dense
        try:
            return with_retries(attempt, known, self._retries)
        finally:
            self.busy = was_busy

    def _from_host(
        self, distinct_rows: DistinctRows | None, attention: Attention, *args: Any, **options: Any
    ) -> Tensor:
        if is_compiling():
            return attention(*args, **options)
        options.update(zip(_ARGUMENTS, args, strict=False))
        q, k, v, heads = options.pop("q"), options.pop("k"), options.pop("v"), options.pop("heads")
        if not (isinstance(q, Tensor) and type(q) is type(k) is type(v)):
            return attention(q, k, v, heads, **options)
        return self.attend(attention, q, k, v, heads, options, distinct_rows(v) if distinct_rows else None)

    def _decide(self, call: Call) -> Choice[Rewrite]:
        objections = {rewrite.name: rewrite.objection(call) for rewrite in REWRITES}
        choice, reason = Choice(STOCK), objections[FUSED]
        if entrants := [rewrite for rewrite in REWRITES if objections[rewrite.name] is None]:
            key, sample = _race_key(call, entrants, self.host), call.sample()
            # Stock may be the inexact one: its split and sub-quadratic attention round their scores to 16 bits.
            judge = sample.is_exact if reason is None else None
            size = call.q.shape[-2] / sample.q.shape[-2]
            race = Race(key, lambda run: partial(run, sample), size, _CALLS_PER_RUN, judge)
            wanted = forced_kernel(entrants, call) if self.fused and self.fused.forced else None
            choice = self.tuner.decide(key, [STOCK, *entrants], [call], race, wanted)
            reason = reason or self.tuner.aside[key].get(FUSED)
        if choice.label != FUSED and reason:
            for_fp32 = call.dense and call.q.dtype == torch.float32 and call.head_size in HEAD_SIZES
            self.declined = max(self.declined, Declined(call.q.shape[-2] * call.k.shape[-2], reason, for_fp32))
        return choice


class DirectCalls(TorchFunctionMode):
    """Within this block, a model's own calls of torch's attention are routed too."""

    def __init__(self, router: Router) -> None:
        super().__init__()
        self._router = router
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _TORCH_ATTENTION:
            result = (_in_a_graph if is_compiling() else self._attend)(*args, **kwargs or {})
            if result is not None:
                return result
        return func(*args, **kwargs or {})

    def serving(self) -> AbstractContextManager[None]:
        """The mode, for compiled code too."""
        return operators.serving(self, operators.ATTENDING, self._from_a_graph)

    def _from_a_graph(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, enable_gqa: bool
    ) -> Tensor | None:
        try:
            return self._attend(q, k, v, mask, scale=scale, enable_gqa=enable_gqa, by_token=True)
        finally:
            if self._router.fused:
                self._router.fused.forget_plans()  # a CUDA graph allows no tensor to outlast the call that made it

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor | None:
        if self._router.busy:
            return None
        with DisableTorchFunction():
            nested = query.is_nested or key.is_nested or value.is_nested
            if nested or not query.ndim == key.ndim == value.ndim == 4 or dropout_p or is_causal:
                reason = "the model's attention is causal, or of an odd kind"
                self._router.declined = max(self._router.declined, Declined(1, reason))
                return None
            heads = query.shape[1]
            if heads != key.shape[1] and not options.get("enable_gqa"):
                return None
        # To ComfyUI a mask of three axes is by batch item, and to torch by head.
        mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        options |= {"mask": mask, "skip_reshape": True, "skip_output_reshape": True}
        self.calls += 1
        return self._router.attend(in_torch, query, key, value, heads, options)


def _in_a_graph(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p or is_causal or not all(operators.is_plain(tensor) for tensor in (query, key, value, attn_mask)):
        return None
    if not query.ndim == key.ndim == value.ndim == 4 or not operators.may_stand_in(query, key, value):
        return None
    if query.shape[0] != key.shape[0] or key.shape[:2] != value.shape[:2] or query.shape[3] not in HEAD_SIZES:
        return None
    if query.shape[1] != key.shape[1] and not enable_gqa:
        return None
    result: Tensor = operators.fused_attention(query, key, value, attn_mask, scale, enable_gqa)
    return result.transpose(1, 2)


def _signature(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[object, ...]:
    """All that an objection or a race's key reads."""
    with DisableTorchFunction():  # under a mode, each attribute would be a Python call
        signature: list[object] = [*options, *map(options.get, _DECIDING_OPTIONS)]
        signature += torch.is_grad_enabled(), torch.is_autocast_enabled(q.device.type)
        mask = options.get("mask")
        signature += type(q), type(k), type(v), type(mask)
        for tensor in (q, k, v, mask) if isinstance(mask, Tensor) else (q, k, v):
            if not tensor.is_nested:
                offset = tensor.storage_offset() * tensor.itemsize % ALIGNMENT
                signature += tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device, tensor.requires_grad
    return tuple(signature)


def _race_key(call: Call, entrants: list[Rewrite], host: str) -> str:
    q, k, v, mask = call.q, call.k, call.v, call.options.get("mask")
    names = " or ".join(dict.fromkeys(rewrite.label for rewrite in entrants))
    key = (
        f"{names}, {getattr(call.attention, '__name__', 'attention')} of {host} "
        f"{dtype_name(q.dtype)}, {call.heads} heads, widths {q.shape[-1]} {k.shape[-1]} {v.shape[-1]}, "
        f"key heads {k.shape[1] if k.ndim == 4 else 'joined'}{'' if k.is_contiguous() else ' strided'}, "
        f"{bucket(q.shape[-2])} x {entrants[0].keys(call)} tokens, mask {getattr(mask, 'ndim', 'none')}"
    )
    if call.fused and any(rewrite.kernel for rewrite in entrants):
        key += f", batch {len(q)}, kernels {call.fused.identity(call.by_head()[0])}"
    if math.ceil(q.shape[-2] / 4) > call.sample().q.shape[-2] + 1:
        key += f", on {call.sample().q.shape[-2]} queries"
    return key
