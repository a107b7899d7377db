"""The exact ways to do an attention call. Each is used only where it has won a race on the user's device.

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

from ...accuracy import error_of, is_close
from ...hardware import CACHE_BYTES, L2_BYTES
from ...kernels.ops.attention import TILINGS
from ...tuning.candidates import Candidate, in_each_tiling
from .fused import FusedAttention

Attention = Callable[..., Tensor]

LAYOUT_TOKENS = 5000
"""Owners of gfx1151 report that contiguous heads lose below about this length."""
FUSED = "fused attention"
_UNDERSTOOD = {"mask", "scale", "enable_gqa", "skip_reshape", "skip_output_reshape", "attn_precision"}
_UNDERSTOOD |= {"transformer_options", "low_precision_attention", "_inside_attn_wrapper", "by_token"}
_WITHOUT_BIAS = ("attention_flash", "attention_sage", "attention3_sage")
"""These hand a call with a mask on to torch, some with a warning each time."""
SAMPLE_QUERIES = (2048, 4096)
"""A race takes a quarter of the queries, within these."""
_JUDGED_QUERIES = 256
_AS_NEAR = 1.5
"""The kernel's bound, as a multiple of torch's own error."""


def in_torch(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None, **options: Any) -> Tensor:
    """Torch's own attention, `[B, heads, L, D]` in and out."""
    own = {name: options[name] for name in ("scale", "enable_gqa") if name in options}
    result: Tensor = torch._C._nn.scaled_dot_product_attention(q, k, v, mask, **own)
    return result


def as_stock_lays_out(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Today's ComfyUI copies strided keys and values `[B, heads, L, D]` on gfx1151, once a head outgrows the L2 cache.

    This is the baseline of the self-test, the benchmark and the paper clock.
    """
    strided = [tensor[0, 0].nbytes for tensor in (k, v) if not tensor.is_contiguous()]
    return (k.contiguous(), v.contiguous()) if sum(strided) > L2_BYTES else (k, v)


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
        parts = [tensor[item : item + 1, span].contiguous() for tensor, span in ((q, queries), (k, keys), (v, keys))]
        own = mask[item : item + 1] if mask is not None and mask.ndim > 2 and len(mask) > 1 else mask
        own = own[:, queries] if own is not None and own.ndim == 4 and own.shape[1] > 1 else own
        given = {**options, "mask": own, "skip_reshape": True, "skip_output_reshape": True}
        out[item, :, queries] = attention(*parts, parts[0].shape[1], **given)[0].transpose(0, 1)
    return out.transpose(1, 2) if options.get("skip_output_reshape") else out.flatten(2)


def _by_head(q: Tensor, k: Tensor, v: Tensor, heads: int) -> list[Tensor]:
    return [torch.unflatten(tensor, 2, (-1, q.shape[2] // heads)).transpose(1, 2) for tensor in (q, k, v)]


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
    fused: FusedAttention | None = None
    dense: bool = False
    """Whether `attention` is plain attention, and nobody's special choice."""

    @property
    def head_size(self) -> int:
        """In channels."""
        return self.q.shape[-1] // (1 if self.options.get("skip_reshape") else self.heads)

    def by_head(self) -> list[Tensor]:
        """Views of q, k and v as `[B, heads, L, D]`."""
        tensors = [self.q, self.k, self.v]
        return tensors if self.options.get("skip_reshape") else _by_head(self.q, self.k, self.v, self.heads)

    def mask_by_head(self) -> Any:
        """ComfyUI gives a mask of three axes by batch item."""
        mask = self.options.get("mask")
        return mask[:, None] if isinstance(mask, Tensor) and mask.ndim == 3 else mask

    def through(self, rewrite: Attention) -> Tensor:
        """Its result by a function that takes the attention function first."""
        return rewrite(self.attention, self.q, self.k, self.v, self.heads, **self.options)

    def sample(self) -> "Call":
        """For a race: some of a long sequence's queries, against all the keys."""
        count, mask = min(max(SAMPLE_QUERIES[0], self.q.shape[-2] // 4), SAMPLE_QUERIES[1]), self.options.get("mask")
        has_rows = isinstance(mask, Tensor) and mask.ndim > 1
        options = {**self.options, "mask": mask[..., :count, :]} if mask is not None and has_rows else self.options
        return self._replace(q=self.q[..., :count, :], options=options)

    def is_exact(self, result: Tensor) -> bool:
        """Whether a result is within rounding of fp64's, or about as near to it as torch's own attention comes.

        It is judged on queries all along a call that the kernel can do.
        """
        (q, k, v), mask = self.by_head(), self.mask_by_head()
        rows, gqa_groups = slice(None, None, math.ceil(q.shape[2] / _JUDGED_QUERIES)), q.shape[1] // k.shape[1]
        if not self.options.get("skip_output_reshape"):
            result = result.unflatten(2, (q.shape[1], -1)).transpose(1, 2)
        if mask is not None:
            mask = mask.expand(*q.shape[:3], -1)[:, :, :1]

        def in_dtype(dtype: torch.dtype) -> Tensor:
            heads = []
            for head in range(q.shape[1]):  # one at a time, to take little memory
                keys, values = (tensor[:, head // gqa_groups, None].to(dtype) for tensor in (k, v))
                bias = (
                    None if mask is None else mask[:, head, None].to(dtype if mask.is_floating_point() else mask.dtype)
                )
                queries = q[:, head, None, rows].to(dtype)
                heads.append(in_torch(queries, keys, values, 1, bias, scale=self.options.get("scale")))
            return torch.cat(heads, 1)

        truth, result = in_dtype(torch.float64), result[:, :, rows]
        if is_close(result, truth, result.dtype):
            return True
        ours, torchs = error_of(result, truth, 0), error_of(in_dtype(q.dtype), truth, 0)
        return (
            ours.largest < math.inf and ours.largest <= _AS_NEAR * torchs.largest and ours.rms <= _AS_NEAR * torchs.rms
        )


@dataclass(frozen=True)
class Rewrite(Candidate[Callable[[Call], Tensor]]):
    """A candidate for an attention call."""

    keys: Callable[[Call], str] = lambda call: str(bucket(call.k.shape[-2]))
    """The keys that it sees, for the name of its race."""


def _no_padding(call: Call) -> str | None:
    if not call.distinct or call.distinct >= call.k.shape[1] or call.options.get("mask") is not None:
        return "no keys are known to repeat, or there is a mask"
    if getattr(call.attention, "__name__", "") in _WITHOUT_BIAS:
        return "this attention takes no bias"
    # log(n) is near 6, where bf16 has steps of 1/32: an error of up to 1.6% in the padding's weight.
    return "bf16 rounds its bias too coarsely" if call.q.dtype == torch.bfloat16 else None


def _no_scatter(call: Call) -> str | None:
    _, q, k, v, heads, options = call[:6]
    if min(q.shape[-2], k.shape[-2]) < LAYOUT_TOKENS:
        return f"it has under {LAYOUT_TOKENS} tokens"
    if options.get("skip_reshape"):
        scattered = not all(tensor.is_contiguous() for tensor in (q, k, v))
    else:
        scattered = heads > 1 and k.shape[2] == v.shape[2]
    return None if scattered else "its heads are contiguous already, or cannot be told apart"


def _no_groups(call: Call) -> str | None:
    _, q, k, v, heads, options = call[:6]
    if k.nbytes + v.nbytes <= CACHE_BYTES:
        return "its keys and values fit the cache as they are"
    apart = options.get("skip_reshape") or k.shape[2] == v.shape[2]
    usual = len(q) == len(k) and isinstance(options.get("mask"), Tensor | None)
    return None if heads > 1 and apart and usual else "its heads cannot be told apart"


def _no_kernel(tiling: int, call: Call) -> str | None:
    options = call.options
    if call.fused is None or not call.dense:
        return "another kind of attention has been chosen"
    if unknown := options.keys() - _UNDERSTOOD:
        return f"the model passes {min(unknown)}, which it does not know"
    if options.get("attn_precision") == torch.float32:
        return "attention in fp32 has been asked for"
    size = call.head_size
    if not options.get("skip_reshape") and any(
        tensor.ndim != 3 or tensor.shape[2] % max(size, 1) for tensor in call[1:4]
    ):
        return "its queries, keys and values are not shaped alike"
    q, k, v = call.by_head()
    return call.fused.objection(q, k, v, call.mask_by_head(), tiling)


def _in_kernel(tiling: int, call: Call) -> Tensor:
    assert call.fused
    with torch._C.DisableTorchFunction():  # all are plain tensors, and under a mode each step would be a Python call
        q, k, v = call.by_head()
        joined = not call.options.get("skip_output_reshape")
        by_token = joined or "by_token" in call.options or not q.is_contiguous()
        out = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2) if by_token else torch.empty_like(q)
        call.fused(q, k, v, out, call.mask_by_head(), call.options.get("scale"), tiling)
        return out.transpose(1, 2).flatten(2) if joined else out


def _fused(tiling: int) -> Rewrite:
    return Rewrite(FUSED, partial(_in_kernel, tiling), "stock", partial(_no_kernel, tiling), kernel=True)


STOCK = Rewrite("stock", lambda call: call.attention(call.q, call.k, call.v, call.heads, **call.options), "stock")
REWRITES = [
    Rewrite(
        "collapsed padding",
        lambda call: call.through(partial(collapsed_padding, call.distinct or 0)),
        "stock",
        _no_padding,
        keys=lambda call: f"{bucket(call.distinct or 1)} of {bucket(call.k.shape[1])}",
    ),
    Rewrite("contiguous heads", lambda call: call.through(contiguous_heads), "stock", _no_scatter),
    Rewrite("grouped heads", lambda call: call.through(grouped_heads), "stock", _no_groups),
    *in_each_tiling(TILINGS, _fused),
]


def bucket(tokens: int) -> int:
    """Lengths within a factor of about 1.4 share one race."""
    return round(2 ** (math.ceil(2 * math.log2(tokens)) / 2))
