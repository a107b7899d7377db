"""Which way each attention call of a run takes, whether it comes through ComfyUI's override or straight to torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import KernelError
from ..policy import dtype_name
from ..tuning.tuner import Race, Tuner, forced_kernel
from .attention import FUSED, REWRITES, STOCK, Attention, Call, Rewrite, bucket, in_torch
from .fused import FusedAttention
from .prompt import PromptMemo

_OPTIONS = ("mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_CALLS_PER_RUN = 1000
_TORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention


@dataclass
class Router:
    """For one run."""

    tuner: Tuner
    fused: FusedAttention | None = None
    is_dense: Callable[[Attention], bool] = lambda attention: False
    """Whether an attention function is the host's plain one. Any other was chosen by somebody, and is not replaced."""
    memo: PromptMemo | None = None
    declined: tuple[int, str] = (0, "no attention call reached us")
    """The scores of the largest call that the fused kernel did not do, and why not."""
    busy: bool = False
    """Whether a dense call is under way, which must not be routed again as it reaches torch."""

    def override(self, previous: Callable[..., Tensor] | None = None) -> Callable[..., Tensor]:
        """A value for ComfyUI's `optimized_attention_override`. A `previous` one goes first, and may call us."""
        if previous is None:
            return partial(self._from_host, self.memo)
        return lambda attention, *args, **options: previous(partial(self._from_host, None, attention), *args, **options)

    def attend(self, call: Call) -> Tensor:
        """By the way that has won."""
        before, self.busy = self.busy, self.busy or call.dense
        try:
            while True:
                winner = None
                try:
                    winner = self._winner(call)
                    return winner.run(call)
                except KernelError:  # it has turned itself off, and said so
                    if winner is not None:
                        self.tuner.forget(winner.label)
        finally:
            self.busy = before

    def _from_host(self, memo: PromptMemo | None, attention: Attention, *args: Any, **options: Any) -> Tensor:
        options.update(zip(("q", "k", "v", "heads", *_OPTIONS), args, strict=False))
        q, k, v, heads = (options.pop(name) for name in ("q", "k", "v", "heads"))
        if not all(isinstance(each, Tensor) for each in (q, k, v)):
            return attention(q, k, v, heads, **options)
        count = memo.distinct_rows(v) if memo else None
        return self.attend(Call(attention, q, k, v, heads, options, count, self.fused, self.is_dense(attention)))

    def _winner(self, call: Call) -> Rewrite:
        objections = {each.name: each.objection(call) for each in REWRITES}
        winner, reason = STOCK, objections[FUSED]
        if field := [each for each in REWRITES if objections[each.name] is None]:
            key, sample = _key(call, field), call.sample()
            # ComfyUI's split and sub-quadratic attention round their scores to 16 bits, so they can be far from exact.
            judge = sample.is_exact if reason is None else None
            size = call.q.shape[-2] / sample.q.shape[-2]
            race = Race(key, lambda run: partial(run, sample), size, _CALLS_PER_RUN, judge)
            wanted = forced_kernel(field, call) if self.fused and self.fused.forced else None
            winner = self.tuner.choose(key, [STOCK, *field], [call], race, wanted)
            reason = reason or self.tuner.aside[key].get(FUSED)
        if winner.label != FUSED and reason:
            self.declined = max(self.declined, (call.q.shape[-2] * call.k.shape[-2], reason))
        return winner


class DirectCalls(TorchFunctionMode):
    """Within this block, a model's own calls of torch's attention are routed too."""

    def __init__(self, router: Router) -> None:
        super().__init__()
        self._router, self.calls = router, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _TORCH_ATTENTION and not self._router.busy and (call := self._call(*args, **kwargs or {})):
            self.calls += 1
            return self._router.attend(call)
        return func(*args, **kwargs or {})

    def _call(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Call | None:
        usual = all(each.ndim == 4 and not each.is_nested for each in (query, key, value))
        if not usual or dropout_p or is_causal or torch.compiler.is_compiling():
            self._router.declined = max(
                self._router.declined, (1, "the model's attention is causal, or of an odd kind")
            )
            return None
        if query.shape[1] != key.shape[1] and not options.get("enable_gqa"):
            return None
        # To ComfyUI a mask of three axes is by batch item, and to torch by head.
        mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        options |= {"mask": mask, "skip_reshape": True, "skip_output_reshape": True}
        return Call(in_torch, query, key, value, query.shape[1], options, None, self._router.fused, True)


def _key(call: Call, field: list[Rewrite]) -> str:
    """The name of a call's race."""
    q, k, v, mask = call.q, call.k, call.v, call.options.get("mask")
    names = " or ".join(dict.fromkeys(each.label for each in field))
    key = (
        f"{names}, {getattr(call.attention, '__name__', 'attention')} "
        f"{dtype_name(q.dtype)}, {call.heads} heads, widths {q.shape[-1]} {k.shape[-1]} {v.shape[-1]}, "
        f"key heads {k.shape[1] if k.ndim == 4 else 'joined'}, "
        f"{bucket(q.shape[-2])} x {field[0].keys(call)} tokens, mask {getattr(mask, 'ndim', 'none')}"
    )
    if call.fused and any(each.kernel for each in field):
        key += f", batch {len(q)}, kernels {call.fused.identity(call.by_head()[0])}"
    if math.ceil(q.shape[-2] / 4) > call.sample().q.shape[-2] + 1:
        key += f", on {call.sample().q.shape[-2]} queries"
    return key
