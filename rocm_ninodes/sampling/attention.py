"""Exact rewrites of an attention call. Each is used only where it has won a race on the user's device.

An attention function takes `(q, k, v, heads, **options)`, with tensors `[B, L, heads * D]`, or `[B, heads, L, D]`
under the option `skip_reshape`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hardware import CACHE_BYTES
from ..policy import dtype_name
from ..tuning.candidates import Candidate
from ..tuning.tuner import Race, Tuner
from .prompt import PromptMemo

Attention = Callable[..., Tensor]

LAYOUT_TOKENS = 5000
"""Owners of gfx1151 report that contiguous heads lose below about this length."""
_OPTIONS = ("mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_WITHOUT_BIAS = ("attention_flash", "attention_sage", "attention3_sage")
"""These hand a call with a mask on to torch, some with a warning each time."""
_CALLS_PER_RUN, _LEAST_SAMPLE = 1000, 2048


def contiguous_heads(attention: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
    """The same attention, with each head's tokens next to each other in memory."""
    if not options.get("skip_reshape"):
        q, k, v = _by_head(q, k, v, heads)
    return attention(q.contiguous(), k.contiguous(), v.contiguous(), heads, **{**options, "skip_reshape": True})


def grouped_heads(attention: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
    """The same attention, a few contiguous heads at a time, so that their keys and values stay in the cache."""
    if not options.get("skip_reshape"):
        q, k, v = _by_head(q, k, v, heads)
    mask, share, size = options.get("mask"), heads // k.shape[1], _cached_heads(k[0, 0], v[0, 0])
    size = math.ceil(k.shape[1] / math.ceil(k.shape[1] / size))
    out = q.new_empty(len(q), q.shape[2], heads, v.shape[3])
    for item, first in product(range(len(q)), range(0, k.shape[1], size)):
        keys, queries = slice(first, first + size), slice(first * share, (first + size) * share)
        parts = [each[item : item + 1, span].contiguous() for each, span in ((q, queries), (k, keys), (v, keys))]
        own = mask[item : item + 1] if mask is not None and mask.ndim > 2 and len(mask) > 1 else mask
        own = own[:, queries] if own is not None and own.ndim == 4 and own.shape[1] > 1 else own
        given = {**options, "mask": own, "skip_reshape": True, "skip_output_reshape": True}
        out[item, :, queries] = attention(*parts, parts[0].shape[1], **given)[0].transpose(0, 1)
    return out.transpose(1, 2) if options.get("skip_output_reshape") else out.flatten(2)


def _by_head(q: Tensor, k: Tensor, v: Tensor, heads: int) -> list[Tensor]:
    return [tensor.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for tensor in (q, k, v)]


def _cached_heads(k: Tensor, v: Tensor) -> int:
    """How many heads, each with these keys and values, fit seven eighths of the cache. It is at least one."""
    return max(1, CACHE_BYTES * 7 // 8 // (k.nbytes + v.nbytes))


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

    def sample(self) -> "Call":
        """For a race: a quarter of a long sequence's queries, against all the keys."""
        count, mask = max(_LEAST_SAMPLE, self.q.shape[-2] // 4), self.options.get("mask")
        has_rows = isinstance(mask, Tensor) and mask.ndim > 1
        options = {**self.options, "mask": mask[..., :count, :]} if mask is not None and has_rows else self.options
        return self._replace(q=self.q[..., :count, :], options=options)


@dataclass(frozen=True)
class Rewrite(Candidate[Callable[[Call], Tensor]]):
    """A candidate for an attention call."""

    keys: Callable[[Call], str] = lambda call: str(_bucket(call.k.shape[-2]))
    """The keys that it sees, for the name of its race."""


def _no_padding(call: Call) -> str | None:
    if not call.distinct or call.distinct >= call.k.shape[1] or call.options.get("mask") is not None:
        return "no keys are known to repeat, or there is a mask"
    if getattr(call.attention, "__name__", "") in _WITHOUT_BIAS:
        return "this attention takes no bias"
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


def _no_groups(call: Call) -> str | None:
    _, q, k, v, heads, options, _ = call
    if k.nbytes + v.nbytes <= CACHE_BYTES:
        return "its keys and values fit the cache as they are"
    apart = options.get("skip_reshape") or k.shape[2] == v.shape[2]
    usual = len(q) == len(k) and isinstance(options.get("mask"), Tensor | None)
    return None if heads > 1 and apart and usual else "its heads cannot be told apart"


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
    Rewrite("grouped heads", lambda call: call.through(grouped_heads), "stock", _no_groups),
]


@dataclass
class AttentionOverride:
    """A value for ComfyUI's `optimized_attention_override`."""

    tuner: Tuner
    previous: Callable[..., Tensor] | None = None
    """The override that was there. It still sees the model's own arguments, and may call on to us."""
    memo: PromptMemo | None = None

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

        first, mask, names = rewrites[0], options.get("mask"), " or ".join(each.name for each in rewrites)
        key = (
            f"{names}, {getattr(attention, '__name__', 'attention')} {dtype_name(q.dtype)}, {heads} heads, "
            f"widths {q.shape[-1]} {k.shape[-1]} {v.shape[-1]}, key heads {k.shape[1] if k.ndim == 4 else 'joined'}, "
            f"{_bucket(q.shape[-2])} x {first.keys(call)} tokens, mask {getattr(mask, 'ndim', 'none')}"
        )
        samples = max(1.0, min(4.0, q.shape[-2] / _LEAST_SAMPLE))
        race = Race(key, lambda run: partial(run, call.sample()), samples, _CALLS_PER_RUN)
        return self.tuner.choose(key, [STOCK, *rewrites], [call], race).run(call)


def _bucket(tokens: int) -> int:
    """Lengths within a factor of about 1.4 share one race."""
    return round(2 ** (math.ceil(2 * math.log2(tokens)) / 2))
