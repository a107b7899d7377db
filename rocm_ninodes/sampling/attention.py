"""Exact rewrites of an attention call. Each is used only where it has won a race on the user's device.

An attention function takes `(q, k, v, heads, **options)`, with tensors `[B, L, heads * D]`, or `[B, heads, L, D]`
under the option `skip_reshape`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..candidates import Candidate, Race, choose
from ..policy import dtype_name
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


class Call(NamedTuple):
    """One attention call, which is the case of every candidate."""

    attention: Attention
    q: Tensor
    k: Tensor
    v: Tensor
    heads: int
    options: dict[str, Any]
    distinct: int | None = None
    """The keys up to the first of a prompt's padding, if the rest is known to repeat that one."""

    def through(self, rewrite: Attention) -> Tensor:
        """Its result by a function that takes the attention function first."""
        return rewrite(self.attention, self.q, self.k, self.v, self.heads, **self.options)


@dataclass(frozen=True)
class Rewrite(Candidate[Callable[[Call], Tensor]]):
    """A candidate for an attention call."""

    keys: Callable[[Call], str] = lambda call: str(_bucket(call.k.shape[-2]))
    """The keys that it sees, for the name of its race."""


def _no_padding(call: Call) -> str | None:
    if not call.distinct or call.distinct >= call.k.shape[1] or call.options.get("mask") is not None:
        return "no keys are known to repeat, or there is a mask"
    # log(n) is near 6, where bf16 has steps of 1/32: an error of up to 1.6% in the padding's weight.
    return "bf16 rounds its bias too coarsely" if call.q.dtype == torch.bfloat16 else None


def _no_scatter(call: Call) -> str | None:
    _, q, k, v, heads, options, _ = call
    if min(q.shape[-2], k.shape[-2]) < LAYOUT_TOKENS:
        return f"it has under {LAYOUT_TOKENS} tokens"
    if options.get("skip_reshape"):
        scattered = not all(tensor.is_contiguous() for tensor in (q, k, v))
    else:
        scattered = heads > 1 and k.shape[2] == v.shape[2]
    return None if scattered else "its heads are contiguous already, or cannot be told apart"


STOCK = Rewrite("stock", lambda call: call.attention(call.q, call.k, call.v, call.heads, **call.options), "stock")
REWRITES = [
    Rewrite(
        "collapsed padding",
        lambda call: call.through(partial(collapsed_padding, call.distinct or 0)),
        "stock",
        _no_padding,
        keys=lambda call: f"{_bucket(call.distinct or 1)} of {_bucket(call.k.shape[1])}",
    ),
    Rewrite("contiguous heads", lambda call: call.through(contiguous_heads), "stock", _no_scatter),
]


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
        count = self.memo.distinct_rows(v) if self.memo and self.previous is None else None
        call = Call(attention, q, k, v, heads, options, count)
        rewrites = [each for each in REWRITES if isinstance(q, Tensor) and each.objection(call) is None]
        if not rewrites:
            return STOCK.run(call)

        first, mask = rewrites[0], options.get("mask")
        key = (
            f"{first.name}, {getattr(attention, '__name__', 'attention')} {dtype_name(q.dtype)}, {heads} heads, "
            f"widths {q.shape[-1]} {k.shape[-1]} {v.shape[-1]}, key heads {k.shape[1] if k.ndim == 4 else 'joined'}, "
            f"{_bucket(q.shape[-2])} x {first.keys(call)} tokens, mask {getattr(mask, 'ndim', 'none')}"
        )
        race = Race(self.store, key, lambda run: partial(run, call), _CALLS_PER_RUN, q.device, self.checkpoint)
        winner = choose([STOCK, *rewrites], [call], race).winner
        if winner is not STOCK:
            self.savings[winner.name] += 1
        return winner.run(call)


def _bucket(tokens: int) -> int:
    """Lengths within a factor of about 1.4 share one race."""
    return round(2 ** (math.ceil(2 * math.log2(tokens)) / 2))
