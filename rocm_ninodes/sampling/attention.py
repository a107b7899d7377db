"""Exact rewrites of an attention call. Each is used only where it has won a race on the user's device.

An attention function takes `(q, k, v, heads, **options)`, with tensors `[B, L, heads * D]`, or `[B, heads, L, D]`
under the option `skip_reshape`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..policy import dtype_name
from ..race import fastest
from ..store import Store
from .prompt import PromptMemo

Attention = Callable[..., Tensor]

LAYOUT_TOKENS = 5000
"""Owners of gfx1151 report that contiguous heads lose below about this length."""
_OPTIONS = ("mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_CALLS_PER_RUN = 1000


def contiguous_heads(attention: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
    """The same attention, with each head's tokens next to each other in memory."""
    if not options.get("skip_reshape"):
        size = q.shape[2] // heads
        q, k, v = (tensor.unflatten(2, (-1, size)).transpose(1, 2) for tensor in (q, k, v))
    return attention(q.contiguous(), k.contiguous(), v.contiguous(), heads, **{**options, "skip_reshape": True})


def collapsed_padding(
    count: int, attention: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any
) -> Tensor:
    """The same attention over the first `count` keys, where all later ones repeat the last of those.

    n equal keys weigh as much as one whose score is raised by log(n).
    """
    bias = q.new_zeros(1, count)
    bias[0, -1] = math.log(k.shape[1] - count + 1)
    return attention(q, k[:, :count].contiguous(), v[:, :count].contiguous(), heads, **{**options, "mask": bias})


@dataclass
class AttentionOverride:
    """A value for ComfyUI's `optimized_attention_override`."""

    store: Store
    savings: Counter[str]
    previous: Callable[..., Tensor] | None = None
    """The override that was there. It still sees the model's own arguments, and may call on to us."""
    memo: PromptMemo | None = None
    checkpoint: Callable[[], None] = lambda: None

    def __call__(self, attention: Attention, *args: Any, **options: Any) -> Tensor:
        if self.previous is not None:
            return self.previous(partial(self._attend, attention), *args, **options)
        return self._attend(attention, *args, **options)

    def _attend(self, attention: Attention, *args: Any, **options: Any) -> Tensor:
        options.update(zip(("q", "k", "v", "heads", *_OPTIONS), args, strict=False))
        q, k, v, heads = (options.pop(name) for name in ("q", "k", "v", "heads"))
        plain = partial(attention, q, k, v, heads, **options)
        if not isinstance(q, Tensor) or (candidate := self._candidate(q, k, v, heads, options)) is None:
            return plain()

        name, size, rewrite = candidate
        rewritten = partial(rewrite, attention, q, k, v, heads, **options)
        mask = options.get("mask")
        key = (
            f"{name}, {getattr(attention, '__name__', 'attention')} {dtype_name(q.dtype)}, {heads} heads, "
            f"widths {q.shape[-1]} {k.shape[-1]} {v.shape[-1]}, key heads {k.shape[1] if k.ndim == 4 else 'joined'}, "
            f"{_bucket(q.shape[-2])} x {size} tokens, mask {getattr(mask, 'ndim', 'none')}"
        )
        entrants = {"stock": lambda: plain, name: lambda: rewritten}
        if fastest(self.store, key, entrants, _CALLS_PER_RUN, q.device, self.checkpoint) != name:
            return plain()
        self.savings[name] += 1
        return rewritten()

    def _candidate(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, options: dict[str, Any]
    ) -> tuple[str, str, Attention] | None:
        count = self.memo.distinct_rows(v) if self.memo and self.previous is None else None
        # log(n) is near 6, where bf16 has steps of 1/32: an error of up to 1.6% in the padding's weight.
        if count and count < k.shape[1] and q.dtype != torch.bfloat16 and options.get("mask") is None:
            return "collapsed padding", f"{_bucket(count)} of {_bucket(k.shape[1])}", partial(collapsed_padding, count)
        if min(q.shape[-2], k.shape[-2]) < LAYOUT_TOKENS:
            return None
        if options.get("skip_reshape"):
            scattered = not all(tensor.is_contiguous() for tensor in (q, k, v))
        else:
            scattered = heads > 1 and k.shape[2] == v.shape[2]
        return ("contiguous heads", str(_bucket(k.shape[-2])), contiguous_heads) if scattered else None


def _bucket(tokens: int) -> int:
    """Lengths within a factor of about 1.4 share one race."""
    return round(2 ** (math.ceil(2 * math.log2(tokens)) / 2))
