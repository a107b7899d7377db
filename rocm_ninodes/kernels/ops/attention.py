"""Exact attention in one pass over keys and values from `pack_keys`, with fp32 scores and row_sum.

A query's weights are `exp2(score - row_max)`, with its largest score so far. They are rounded to 16 bits for the matrix
units; in fp16 after a factor of 2**14, so that small ones keep their bits.

The *quick* form has no mask, and scales a score and subtracts the maximum in one fused step. Beyond 1,024 either way
that is not exact. An early maximum far below zero leaves no trace but an overflow. So it marks in `redo` the queries
whose last maximum is beyond that, or whose sums are not finite. The CAREFUL form, which also adds a bias, does only
the marked queries, or all if they are `masked`.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..operation import (
    AlignedLong,
    Calls,
    Draw,
    Float,
    Floats,
    Grid,
    Int,
    Operands,
    Operation,
    Setting,
    StridedFloats,
    StridedOperands,
    Value,
    Variant,
    Work,
    cdiv,
    constexpr,
    padded,
    source,
)
from ..pieces import product, rounded
from .pack_keys import BLOCK, HEAD_SIZES, PRECISIONS, strides, unpacked

if TYPE_CHECKING:
    import triton.language as tl

MARKED = 256
"""The queries that share a mark in `redo`."""


@source
def _scores(x: Value, keys: Value) -> Value:
    return product(x, tl.load(keys), tl.zeros((x.shape[0], keys.shape[1]), tl.float32))


@source
def _rescale(acc: Value, row_sum: Value, row_max: Value, top: Value) -> tuple[Value, Value, Value]:
    """To a running maximum that is at least `top`."""
    new = tl.maximum(row_max, top)
    alpha = tl.exp2(row_max - new)
    # The same factor in a second register, as two multiplications issue together only from different ones.
    even = (tl.arange(0, acc.shape[1]) & 2 == 0)[None, :]
    return acc * tl.where(even, alpha[:, None], tl.minimum(alpha, 1.0)[:, None]), row_sum * alpha, new


@source
def _accumulate(acc: Value, row_sum: Value, exponents: Value, values: Value) -> tuple[Value, Value]:
    weights = tl.exp2(exponents)
    row_sum += tl.sum(weights, 1)
    if values.dtype.element_ty == tl.bfloat16:  # RDNA3 has no instruction that rounds to it
        weights = (weights.to(tl.uint32, bitcast=True) + 0x8000 >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        weights = (weights * 16384.0).to(tl.float16)
    pairs = tl.reshape(weights, (weights.shape[0], weights.shape[1] // 4, 2, 2))
    return product(tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), weights.shape), tl.load(values), acc), row_sum


@source
def attention(
    q: StridedOperands,
    keys: Operands,
    values: Operands,
    bias: StridedFloats,
    redo: Floats,
    out: StridedOperands,
    scale: Float,
    heads: Int,
    queries: Int,
    length: Int,
    gqa_groups: Int,
    masked: Int,
    q_item: AlignedLong,
    q_head: AlignedLong,
    q_row: AlignedLong,
    out_item: AlignedLong,
    out_head: AlignedLong,
    out_row: AlignedLong,
    bias_item: AlignedLong,
    bias_head: AlignedLong,
    HEAD: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
    CAREFUL: constexpr,
) -> None:
    """One program takes QUERIES queries of one head of one batch item, and all keys, KEYS at a time."""
    first, head, item = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    redo += (item * heads + head).to(tl.int64) * tl.cdiv(queries, 256)
    if CAREFUL:  # noqa: SIM102  the outer condition is a constant
        if (masked == 0) & (tl.load(redo + first // 256) == 0):
            return
    channel, key = tl.arange(0, HEAD), tl.arange(0, KEYS)
    row = tl.minimum(first + tl.arange(0, QUERIES), queries - 1)
    x = tl.load(q + q_item * item + q_head * head + q_row * row[:, None] + channel[None, :])
    packed = ((item * heads + head) // gqa_groups).to(tl.int64) * tl.cdiv(length, 64) * 64 * HEAD
    keys, values = keys + packed, values + packed
    across = key[None, :] * HEAD + channel[:, None]
    down = (key // 32 * 32 * HEAD + key % 32)[:, None] + channel[None, :] * 32
    acc, row_sum = tl.zeros((QUERIES, HEAD), tl.float32), tl.zeros((QUERIES,), tl.float32)
    if CAREFUL:
        bias += bias_item * item + bias_head * head
        row_max = tl.full((QUERIES,), -3.4e38, tl.float32)
        for start in range(0, length, KEYS):
            scores = _scores(x, keys + start * HEAD + across)
            own = tl.load(bias + start + tl.arange(0, 2)[:, None] * (KEYS // 2) + tl.arange(0, KEYS // 2)[None, :])
            scores = scores * scale + tl.reshape(tl.permute(own, (1, 0)), (KEYS,))[None, :]
            acc, row_sum, row_max = _rescale(acc, row_sum, row_max, tl.max(scores, 1))
            acc, row_sum = _accumulate(acc, row_sum, scores - row_max[:, None], values + start * HEAD + down)
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # with every key masked, torch gives zeros too
    else:
        last = (length - 1) // KEYS * KEYS  # the ragged end comes first, so that the loop needs no mask
        scores = tl.where((key < length - last)[None, :], _scores(x, keys + last * HEAD + across), -float("inf"))
        row_max = tl.max(scores, 1) * scale
        acc, row_sum = _accumulate(acc, row_sum, scores * scale - row_max[:, None], values + last * HEAD + down)
        for start in range(0, last, KEYS):
            scores = _scores(x, keys + start * HEAD + across)
            acc, row_sum, row_max = _rescale(acc, row_sum, row_max, tl.max(scores, 1) * scale)
            acc, row_sum = _accumulate(acc, row_sum, scores * scale - row_max[:, None], values + start * HEAD + down)
    row = first + tl.arange(0, QUERIES)
    if not CAREFUL:
        sound = (tl.abs(row_max) < 1024.0) & (tl.abs(tl.sum(acc, 1) + row_sum) < float("inf"))
        tl.store(redo + first // 256 + tl.arange(0, QUERIES) // 256, 1.0, (row < queries) & ~sound)
    if q.dtype.element_ty == tl.float16:
        row_sum *= 16384.0
    acc = tl.reshape(acc * (1 / row_sum)[:, None], (QUERIES, HEAD // 16, 8, 2))
    acc = tl.reshape(tl.permute(acc, (0, 1, 3, 2)), (QUERIES, HEAD))
    out += out_item * item + out_head * head + out_row * row[:, None] + channel[None, :]
    tl.store(out, rounded(acc, out), (row < queries)[:, None])


def reference(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor,
    redo: Tensor,
    out: Tensor,
    scale: float,
    length: int,
    gqa_groups: int,
    masked: int,
    CAREFUL: int,
    **others: object,
) -> None:
    """`q` and `out` are `[B, H, L, D]`, and `gqa_groups` heads have the same keys.

    `scale` and `bias` are in powers of two. `bias` is `[B or 1, H or 1, padded length]`, from `in_lanes`,
    and is minus infinity beyond `length`.
    """
    k, v = (tensor[:, :, :length].float().repeat_interleave(gqa_groups, 1) for tensor in (keys, unpacked(values)))
    scores = q.float() @ k.mT * scale
    if CAREFUL:
        scores += bias.unflatten(2, (-1, 2, BLOCK // 2)).mT.flatten(2)[:, :, None, :length]
    weights = (scores - scores.amax(3, keepdim=True).clamp_min(-3.4e38)).exp2()
    result = weights @ v / weights.sum(3, keepdim=True).clamp_min(1)
    if CAREFUL and not masked:
        result = torch.where(redo.repeat_interleave(MARKED, 2)[:, :, : q.shape[2], None] != 0, result, out)
    out.copy_(result)


def in_lanes(bias: Tensor) -> Tensor:
    """`[..., keys]` with each block's even keys before its odd ones, as the two halves of a wave read them."""
    lanes: Tensor = bias.unflatten(-1, (-1, BLOCK // 2, 2)).mT.flatten(-3)
    return lanes


def trials(variant: Variant, draw: Draw) -> Calls:
    """Ragged queries and keys, with shared keys and strided heads. Then a single key, or one marked block."""
    size, careful = variant.constants["HEAD"], variant.constants["CAREFUL"]
    for items, heads, queries, length, masked in ((1, 2, 19, 131, 1), (2, 1, MARKED + 2 if careful else 3, 1, 0)):
        packed, marks = (items, 1, padded(length, BLOCK), size), (items, heads, cdiv(queries, MARKED))
        shapes = {"q": (items, queries, heads, size), "out": (items, heads, queries, size), "redo": marks}
        given = draw(**shapes, keys=packed, values=packed, bias=(1, heads, packed[2]))
        given["redo"].zero_()[-1, :, -1] = careful
        given["bias"][..., length:] = -torch.inf
        given |= strides("q", given["q"].transpose(1, 2)) | strides("out", given["out"])
        sizes = {
            "heads": heads,
            "queries": queries,
            "length": length,
            "gqa_groups": heads,
            "masked": masked,
            "scale": 0.2,
        }
        yield {**given, **sizes, "bias": in_lanes(given["bias"]), "bias_item": 0, "bias_head": packed[2]}


def _grid(k: Any) -> Grid:
    return cdiv(k.queries, k.QUERIES), k.q.shape[1], len(k.q)


def _work(k: Any) -> Work:
    """A head's keys and values stay in the cache while its queries pass, so they count once."""
    if k.CAREFUL and not k.masked:
        return Work(k.redo.nbytes)
    flops = 4 * len(k.q) * k.q.shape[1] * padded(k.queries, k.QUERIES) * padded(k.length, k.KEYS) * k.HEAD
    return Work(2 * k.q.numel() * k.q.itemsize + 2 * k.keys.nbytes, flops, 2)


_CLAUSES = (("llvm_fn_attrs", "amdgpu-sched-strategy=max-memory-clause"),)
"""Fewer waits between the loads from LDS. A Triton that lacks the option ignores it."""
_THREE_WORKGROUPS = (("waves_per_eu", 6),)
"""At most 240 registers, with which three workgroups of 8 waves fit a pair of compute units."""
_SETTINGS = [
    *(Setting(dtype, (128, 128, 64, 0), 8, options=_THREE_WORKGROUPS) for dtype in PRECISIONS),
    *(Setting(dtype, (128, 256, 64, 0), 16) for dtype in PRECISIONS),
    *(Setting(dtype, (64, *tile, 0), 8, options=_CLAUSES) for dtype in PRECISIONS for tile in ((128, 64), (256, 32))),
    *(Setting(dtype, (size, MARKED, BLOCK, 1), 16) for dtype in PRECISIONS for size in HEAD_SIZES),
]
"""256 queries share each load among more waves. 32 keys take fewer registers, and wait less at each barrier."""
TILINGS = 2
"""The most quick settings that a dtype and head size have."""
OPERATION = Operation(attention, reference, _SETTINGS, _grid, _work, trials)
