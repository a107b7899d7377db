"""Running code that is not ours under a memory limit, so that what fits is known and not estimated."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..errors import BudgetError
from ..log import size_text
from .operands import tensors_in

_SMALL_SHARE = 1 / 64


class MemoryLimit(TorchDispatchMode):
    """Counts the tensors that a block makes, until they are freed. It raises BudgetError before they pass `limit`."""

    def __init__(self, limit: int, device: torch.device | None = None) -> None:
        """With a `device`, tensors elsewhere do not count."""
        super().__init__()
        self.limit, self.peak, self._device, self._held = limit, 0, device, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        passing = 0 if func._schema.is_mutable else self._foresee(func, args, kwargs)
        given = {id(tensor.untyped_storage()) for tensor in _tensors(args, *kwargs.values())}
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            if id(storage := tensor.untyped_storage()) not in given and self._counts(tensor.device):
                given.add(id(storage))
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self._check(passing)
        return result

    def _foresee(self, func: Any, args: Any, kwargs: dict[str, Any]) -> int:
        """Refuse a large operation by its shapes. Returns what it needs besides its result while it runs."""
        inputs, name = _tensors(args), func.__name__
        convolves = name.startswith(("conv", "cudnn_conv")) and len(inputs) > 1
        if inputs and not convolves and max(tensor.nbytes for tensor in inputs) < _SMALL_SHARE * self.limit:
            return 0
        placed = {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
        if not inputs and placed is kwargs:
            return 0
        if not self._counts(torch.device(kwargs.get("device") or (inputs[0].device if inputs else "cpu"))):
            return 0
        shapes = tree_map(_shape_only, (args, placed))
        try:
            results = _tensors(func(*shapes[0], **shapes[1]))
        except RuntimeError:  # not every operation has a meta form
            return 0
        # What looks like a view may be a copy.
        given = {id(tensor.untyped_storage()) for tensor in _tensors(shapes[0], *shapes[1].values())}
        passing = _workspace(inputs[0], inputs[1], results[0]) if convolves else 0
        self._check(passing + sum(result.nbytes for result in results if id(result.untyped_storage()) not in given))
        return passing

    def _counts(self, device: torch.device) -> bool:
        return device.type != "meta" and (self._device is None or self._device.type == device.type)

    def _check(self, more: int) -> None:
        self.peak = max(self.peak, self._held + more)
        if self.peak > self.limit:
            raise BudgetError(f"it needs {size_text(self.peak)} or more, and {size_text(self.limit)} is free")

    def _free(self, size: int) -> None:
        self._held -= size


def _workspace(x: Tensor, weight: Tensor, result: Tensor) -> int:
    """Without its library, a convolution unfolds its input: on a GPU an item at a time. A library reorders it."""
    library = torch.backends.mkldnn if x.device.type == "cpu" else torch.backends.cudnn
    if library.enabled:
        return x.nbytes + result.nbytes
    return weight[0].nbytes * result[: len(result) if x.device.type == "cpu" else 1, 0].numel()


def _tensors(*values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.layout == torch.strided]


def _shape_only(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
