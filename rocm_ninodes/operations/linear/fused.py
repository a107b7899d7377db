"""A linear layer by our own kernel."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...hardware import Hardware
from ...kernels.launch import Kernels, are_wanted, kernel_mode, prepared, reason_for
from ...kernels.operation import ALIGNMENT, MOST_SMALL_BYTES, Operation, Variant, cdiv, padded
from ...kernels.ops import LINEAR_OPERATIONS
from ...kernels.ops.linear import FP8_OPERATION, OPERATION
from ...kernels.ops.pack_keys import PRECISIONS
from ...policy import dtype_name
from ..attention.fused import LAUNCH_FLOPS

STAGGER_BYTES = 256
"""From one column of tiles to the next. Eight columns then cover the 2,048 bytes at which rows collide."""
_WHOLE_TILES = 256
"""A launch's rows and outputs are a multiple of this, but for the last."""


class Order(NamedTuple):
    """One member of the kernel's family."""

    tile: tuple[int, int, int]
    band_rows: int
    """The rows that are launched together."""
    staggered: bool = False


class Operands(NamedTuple):
    """A contiguous weight `[outputs, inputs]`: in the activation's dtype, or else e4m3 with its `scale`."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None


class _Launch(NamedTuple):
    rows: slice
    outputs: slice
    run: Callable[..., None]


class FusedLinear:
    """For one run. It gets ready only the dtype that a model turns out to use."""

    def __init__(self, hardware: Hardware, device: torch.device, checkpoint: Callable[[], None] = lambda: None) -> None:
        self._hardware = hardware
        self._device = device
        self._checkpoint = checkpoint
        self.wanted = are_wanted(hardware)
        self.forced = kernel_mode() == "force"
        self._kernels: dict[torch.dtype, Kernels | None] = {}
        self._plans: dict[object, list[_Launch]] = {}

    def objection(self, dtype: torch.dtype, operands: Operands, order: Order) -> str | None:
        """Why it cannot multiply an activation of this dtype."""
        outputs, inputs = operands.weight.shape
        if not self.wanted:
            return "our kernels are off here"
        if dtype_name(dtype) not in PRECISIONS:
            return f"it needs fp16 or bf16, and the layer is in {dtype_name(dtype)}"
        if inputs % order.tile[2] or outputs % ALIGNMENT:
            return f"it takes inputs in multiples of {order.tile[2]}, and outputs in multiples of {ALIGNMENT}"
        variant = _variant(dtype, operands, order)
        kernels = self._kernels_for(dtype)
        if kernels is None or variant not in kernels.launches:
            return reason_for([variant], self._hardware, self._device)
        return None

    def identity(self, dtype: torch.dtype) -> str:
        """For the name of a race."""
        kernels = self._kernels_for(dtype)
        return kernels.identity(LINEAR_OPERATIONS) if kernels else ""

    def __call__(self, operands: Operands, order: Order, x: Tensor) -> Tensor:
        """`F.linear`, where there is no objection. May raise KernelError."""
        weight, bias, scale = operands
        outputs, inputs = weight.shape
        rows = _aligned(x.reshape(-1, inputs))
        out = x.new_empty(len(rows), outputs)
        key = x.dtype, len(rows), outputs, inputs, bias is None, scale is None, order
        if key not in self._plans:
            self._plans[key] = self._plan(rows, operands, order)
        stored = _aligned(weight) if scale is None else _aligned(weight).view(torch.int32)
        added = out[0] if bias is None else _aligned(bias)  # without a bias it is not read
        scales = () if scale is None else (scale,)
        for down, across, run in self._plans[key]:
            run(rows[down], stored[across], added[across], out[down, across], *scales)
        return out.view(*x.shape[:-1], outputs)

    def _plan(self, x: Tensor, operands: Operands, order: Order) -> list[_Launch]:
        """The launches for every call that is shaped like this one. None spans 2 GB, or outlasts attention's."""
        kernels = self._kernels_for(x.dtype)
        assert kernels
        variant = _variant(x.dtype, operands, order)
        height, _, depth = order.tile
        outputs, inputs = operands.weight.shape
        stored_bytes = operands.weight.itemsize
        columns = _parts(outputs, MOST_SMALL_BYTES // (inputs * stored_bytes))
        most_rows = min(
            MOST_SMALL_BYTES // (max(inputs, outputs) * x.itemsize), int(LAUNCH_FLOPS // (2 * inputs * columns[0].stop))
        )
        fixed = {
            **dict.fromkeys(("x", "weight", "bias", "out", "scale"), x),
            "inputs": inputs,
            "out_row": outputs,
            "has_bias": int(operands.bias is not None),
            "stagger": cdiv(STAGGER_BYTES, depth * stored_bytes) if order.staggered else 0,
        }
        launches = []
        for down, across in product(_parts(len(x), most_rows), columns):
            rows = down.stop - down.start
            band = cdiv(cdiv(rows, height), cdiv(rows, order.band_rows))  # so that the last is not a narrow one
            run = kernels.bind(variant, **fixed, rows=rows, outputs=across.stop - across.start, band=band)
            launches.append(_Launch(down, across, run))
        return launches

    def _kernels_for(self, dtype: torch.dtype) -> Kernels | None:
        if dtype not in self._kernels:
            variants = [variant for operation in LINEAR_OPERATIONS for variant in _in_dtype(operation, dtype)]
            self._kernels[dtype] = prepared(variants, self._hardware, self._device, self._checkpoint)
        return self._kernels[dtype]


def _in_dtype(operation: Operation, dtype: torch.dtype) -> list[Variant]:
    return [variant for variant in operation.variants if variant.dtype == dtype_name(dtype)]


def _variant(dtype: torch.dtype, operands: Operands, order: Order) -> Variant:
    operation = OPERATION if operands.scale is None else FP8_OPERATION
    return next(variant for variant in _in_dtype(operation, dtype) if variant.setting.blocks == order.tile)


def _aligned(tensor: Tensor) -> Tensor:
    """Itself, or else a copy that lies as the kernel takes for granted."""
    if tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _parts(count: int, most: int) -> list[slice]:
    """About equal ones, in whole tiles."""
    most = max(1, most // _WHOLE_TILES) * _WHOLE_TILES
    size = padded(cdiv(count, cdiv(count, most)), _WHOLE_TILES)
    return [slice(start, min(count, start + size)) for start in range(0, count, size)]
