"""Attention by our own kernel. Tensors are `[B, heads, L, D]`, with any strides but the last."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...device.pace import Pace
from ...hardware import Hardware
from ...kernels.launch import Kernels, are_wanted, kernel_mode, prepared, reason_for
from ...kernels.operation import ALIGNMENT, Variant, cdiv, padded
from ...kernels.ops import ATTENTION_OPERATIONS
from ...kernels.ops.attention import MARKED, in_lanes
from ...kernels.ops.pack_keys import BLOCK, HEAD_SIZES, PRECISIONS, strides
from ...policy import dtype_name

SCRATCH_BYTES = 256 << 20
"""The most that the packed keys and values take. They are packed a few heads at a time."""
LAUNCH_FLOPS = 5e12
"""A fifth of a second at 25 TFLOPS, so that Cancel is quick and no driver's watchdog fires."""
LEAST_SCORES = 1 << 20
"""Queries times keys. Below this, three launches cost more than any kernel saves."""
_MOST_PROGRAMS, _ROWS = 1 << 14, 256
_LOG2_E = math.log2(math.e)


class _Part(NamedTuple):
    """The queries of one launch."""

    q_index: tuple[slice, slice, slice]
    redo_shape: torch.Size
    launches: list[Callable[..., None]]
    flops: float


class _Group(NamedTuple):
    """The batch items and heads whose keys and values are packed together."""

    kv_index: tuple[slice, slice]
    packed_shape: torch.Size
    pack: Callable[..., None]
    parts: list[_Part]


class FusedAttention:
    """For one run. It compiles only the dtype and head size that a model turns out to use."""

    def __init__(self, hardware: Hardware, device: torch.device, checkpoint: Callable[[], None] = lambda: None) -> None:
        self._hardware, self._device, self._checkpoint = hardware, device, checkpoint
        self.wanted, self.forced = are_wanted(hardware), kernel_mode() == "force"
        self._kernels: dict[tuple[torch.dtype, int], Kernels | None] = {}
        self._plans: dict[object, tuple[list[_Group], Tensor]] = {}
        self._pace = Pace(device)
        self._queued = 0.0

    def objection(self, q: Tensor, k: Tensor, v: Tensor, mask: object = None, tiling: int = 0) -> str | None:
        """Why it cannot do a call, in the tile setting of that rank."""
        if not self.wanted:
            return "our kernels are off here"
        if objection := _unfit(q, k, v, self._device) or _unfit_mask(mask, q, k):
            return objection
        if q.shape[2] * k.shape[2] < LEAST_SCORES and not self.forced:
            return "the picture is too small for it to gain"
        kernels, (precision, size) = self._kernels_for(q), (dtype_name(q.dtype), q.shape[3])
        quick = kernels.ranked("attention", precision, HEAD=size, CAREFUL=0) if kernels else []
        if not (kernels and quick and all(self._others(kernels, q))):
            return reason_for(_variants(q), self._hardware, self._device)
        return None if tiling < (len(quick) if mask is None else 1) else "it has no such tiles"

    def identity(self, q: Tensor) -> str:
        """For the name of a race."""
        kernels = self._kernels_for(q)
        return kernels.identity(ATTENTION_OPERATIONS) if kernels else ""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor | None, scale: float | None, tiling: int = 0
    ) -> Tensor:
        """Fill `out`, where there is no objection. May raise KernelError."""
        layout = (q.dtype, q.shape, k.shape, q.stride(), k.stride(), v.stride(), out.stride(), scale, tiling)
        bias = None if mask is None else _bias(mask, k.shape[2], q).expand(*q.shape[:2], -1)
        if (key := (layout, None if bias is None else bias.stride())) not in self._plans:
            self._plans[key] = self._plan(q, k, v, out, bias, scale, tiling)
        groups, no_bias = self._plans[key]
        for group in groups:
            keys, values = q.new_empty(2, *group.packed_shape).unbind()
            group.pack(k[group.kv_index], v[group.kv_index], keys, values)
            for part in group.parts:
                redo = q.new_zeros(part.redo_shape, dtype=torch.float32)
                own_bias = no_bias if bias is None else bias[part.q_index[:2]]
                tensors = q[part.q_index], keys, values, own_bias, redo, out[part.q_index]
                for launch in part.launches:
                    launch(*tensors)
                self._queued += part.flops
                self._pace.queued(self._queued)
                self._checkpoint()
            del keys, values, tensors  # before the next are made
        return out

    def forget_plans(self) -> None:
        """Each holds a small tensor."""
        self._plans.clear()

    def _plan(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, bias: Tensor | None, scale: float | None, tiling: int
    ) -> tuple[list[_Group], Tensor]:
        """The launches for every call that is laid out like this one, and the bias of a call without a mask."""
        kernels = self._kernels_for(q)
        assert kernels
        (pack,), (careful,) = self._others(kernels, q)
        length, gqa_groups, size = k.shape[2], q.shape[1] // k.shape[1], q.shape[3]
        scale = size**-0.5 if scale is None else scale
        masked = bias is not None or not scale > 0  # the quick form takes the largest score before it scales them
        quick = kernels.ranked("attention", dtype_name(q.dtype), HEAD=size, CAREFUL=0)[tiling]
        no_bias = _bias(None, length, q)
        bias = no_bias.expand(*q.shape[:2], -1) if bias is None else bias
        fixed = {"scale": scale * _LOG2_E, "length": length, "gqa_groups": gqa_groups, "masked": int(masked)}
        groups = []
        for items, heads in _groups(q, k):
            keys = torch.empty(*k[items, heads].shape[:2], padded(length, BLOCK), size, device="meta")
            packed = {"keys": keys, "values": keys}
            given = {**strides("k", k[items, heads]), **strides("v", v[items, heads]), **packed}
            group = _Group(
                (items, heads), keys.shape, kernels.bind(pack, **given, heads=keys.shape[1], length=length), []
            )
            row_flops = 4 * keys.numel() * gqa_groups
            for first in range(0, q.shape[2], rows := _rows(row_flops)):
                index = items, slice(heads.start * gqa_groups, heads.stop * gqa_groups), slice(first, first + rows)
                batch, count, queries, _ = q[index].shape
                redo = torch.empty(batch, count, cdiv(queries, MARKED), device="meta")
                given = {**strides("q", q[index]), **strides("out", out[index]), **strides("bias", bias[index[:2]])}
                given |= {**packed, **fixed, "redo": redo, "heads": count, "queries": queries}
                launches = [kernels.bind(variant, **given) for variant in ((careful,) if masked else (quick, careful))]
                group.parts.append(_Part(index, redo.shape, launches, row_flops * queries))
            groups.append(group)
        return groups, no_bias

    def _kernels_for(self, q: Tensor) -> Kernels | None:
        if (key := (q.dtype, q.shape[3])) not in self._kernels:
            self._kernels[key] = prepared(_variants(q), self._hardware, self._device, self._checkpoint)
        return self._kernels[key]

    @staticmethod
    def _others(kernels: Kernels, q: Tensor) -> tuple[list[Variant], list[Variant]]:
        """The packing and the careful form, each of which has one variant."""
        precision, size = dtype_name(q.dtype), q.shape[3]
        careful = kernels.ranked("attention", precision, HEAD=size, CAREFUL=1)
        return kernels.ranked("pack_keys", precision, HEAD=size), careful


def _variants(q: Tensor) -> list[Variant]:
    listed = (variant for operation in ATTENTION_OPERATIONS for variant in operation.variants)
    return [
        variant for variant in listed if (variant.dtype, variant.constants["HEAD"]) == (dtype_name(q.dtype), q.shape[3])
    ]


def _unfit(q: Tensor, k: Tensor, v: Tensor, device: torch.device) -> str | None:
    if not q.dtype == k.dtype == v.dtype or dtype_name(q.dtype) not in PRECISIONS:
        return f"it needs fp16 or bf16, and the model's attention is in {dtype_name(q.dtype)}"
    if not q.ndim == k.ndim == 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3] or not q.numel() * k.numel():
        return "its queries, keys and values are not shaped alike"
    if q.shape[3] not in HEAD_SIZES or q.shape[1] % k.shape[1]:
        return f"it takes heads of {' or '.join(map(str, HEAD_SIZES))} channels, and the model's have {q.shape[3]}"
    if _packed_bytes(k) > SCRATCH_BYTES or q.shape[1] > _MOST_PROGRAMS:
        return "it has too many keys or heads"
    if torch.is_autocast_enabled(device.type) or any(
        tensor.requires_grad and torch.is_grad_enabled() for tensor in (q, k, v)
    ):
        return "autocast or gradients are on"
    for tensor in (q, k, v):
        steps = [step for size, step in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
        aligned = not any(step % ALIGNMENT for step in (*steps, tensor.storage_offset() * tensor.itemsize))
        if not _is_plain(tensor, device) or tensor.stride(3) != 1 or not aligned:
            return "its tensors are of a special kind, or lie oddly in memory"
    return None


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    """A quantized tensor is a subclass."""
    here = tensor.device.type == device.type and (tensor.device.index or 0) == (device.index or 0)
    return here and not tensor.is_nested and type(tensor) is type(torch.empty(0, device=device))


def _unfit_mask(mask: object, q: Tensor, k: Tensor) -> str | None:
    if mask is None:
        return None
    if not (isinstance(mask, Tensor) and _is_plain(mask, q.device) and 0 < mask.ndim <= 4):
        return "its mask is of a special kind"
    if mask.dtype != torch.bool and not mask.is_floating_point():
        return "its mask is of a special kind"
    items, heads, rows, keys = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if rows > 1 and mask.stride(-2):
        return "its mask differs from query to query"
    fits = items in (1, len(q)) and heads in (1, q.shape[1]) and rows in (1, q.shape[2]) and keys == k.shape[2]
    return None if fits else "its mask does not fit its keys"


def _bias(mask: Tensor | None, length: int, like: Tensor) -> Tensor:
    """`[B or 1, heads or 1, padded length]`, as the kernel takes it."""
    if mask is None:
        bias = like.new_zeros(1, 1, length, dtype=torch.float32)
    elif (row := mask[(None,) * (4 - mask.ndim)][:, :, 0]).dtype == torch.bool:
        bias = torch.where(row, 0.0, -math.inf).float()
    else:  # the lowest finite value stays finite, as with it a row of such keys weighs them alike
        bias = torch.where(row.isinf(), row.float(), (row.float() * _LOG2_E).clamp(-3e38, 3e38))
    return in_lanes(functional.pad(bias, (0, padded(length, BLOCK) - length), value=-math.inf))


def _packed_bytes(k: Tensor) -> int:
    """Of one head's keys and values."""
    return 2 * padded(k.shape[2], BLOCK) * k.shape[3] * k.itemsize


def _groups(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
    """Batch items and heads of keys that go together: as many as a launch and the scratch memory allow."""
    items, heads = k.shape[:2]
    flops = _packed_bytes(k) * padded(q.shape[2], _ROWS) * (q.shape[1] // heads)
    most = max(1, min(int(LAUNCH_FLOPS // flops), SCRATCH_BYTES // _packed_bytes(k), _MOST_PROGRAMS))
    together, size = max(1, most // heads), cdiv(heads, cdiv(heads, most))
    for item, head in product(range(0, items, together), range(0, heads, size)):
        yield slice(item, item + together), slice(head, head + size)


def _rows(row_flops: float) -> int:
    """The queries of one launch."""
    return max(1, int(LAUNCH_FLOPS / row_flops) // _ROWS) * _ROWS
