"""State dicts whose large tensors are read only when a model takes them, and then straight into the model."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .header import TensorEntry
from .reader import Reader

_EAGER_BYTES = 4096
"""Scales, quantisation settings and the like, which loaders inspect as Python values."""
_DESCRIPTIVE = frozenset(
    "shape dtype device ndim layout is_meta is_cuda is_cpu is_nested is_sparse is_leaf requires_grad grad grad_fn "
    "nbytes itemsize size dim numel nelement element_size is_floating_point is_complex requires_grad_ __len__ "
    "untyped_storage".split()
)
"""Newer hosts tag each tensor's storage with its file. A lazy tensor's storage holds no data, but takes a tag."""


class LazyTensor(Tensor):
    """Knows its shape and dtype. `copy_` from it and `.to` read the file directly; anything else reads it whole."""

    reader: Reader
    entry: TensorEntry
    family: list["weakref.ref[LazyTensor]"]
    """Every lazy tensor of the load."""
    value: Tensor | None

    def __new__(cls, reader: Reader, entry: TensorEntry, family: list["weakref.ref[LazyTensor]"]) -> "LazyTensor":
        lazy = Tensor._make_wrapper_subclass(cls, entry.shape, dtype=entry.dtype, device=torch.device("cpu"))
        lazy.reader, lazy.entry, lazy.family, lazy.value = reader, entry, family, None
        family.append(weakref.ref(lazy))
        return lazy

    def whole(self) -> Tensor:
        """The whole tensor, read once, so that changes made in place last."""
        if self.value is None:
            self.value = self.reader.read(self.entry)
            self.reader.kept.append((self.entry.size, weakref.ref(self.value.untyped_storage())))
        return self.value

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name in ("__get__", "__set__") else name) in _DESCRIPTIVE:  # type: ignore[attr-defined]
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "copy_" and len(args) > 1 and _unread(args[1]) and _can_fill(args[0], args[1].entry):
            return args[1].reader.read_into(args[1].entry, args[0])
        if name == "detach" and isinstance(args[0], LazyTensor):  # nn.Parameter insists on getting the same type
            twin = LazyTensor(args[0].reader, args[0].entry, args[0].family)
            twin.value = args[0].value
            return twin
        if name == "to" and _unread(args[0]):
            wanted = torch.empty(0, dtype=args[0].dtype).to(*args[1:], **kwargs)
            if (wanted.device.type, wanted.dtype) != ("cpu", args[0].dtype):
                return args[0].reader.read(args[0].entry, wanted.device, wanted.dtype)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def lazy_state_dict(reader: Reader, entries: Mapping[str, TensorEntry]) -> Iterator[dict[str, Tensor]]:
    """A file's tensors for the length of a block. One that is still held at the end becomes an ordinary tensor."""
    family: list[weakref.ref[LazyTensor]] = []
    state = {
        name: LazyTensor(reader, entry, family)
        if len(entry.shape) > 1 and entry.size > _EAGER_BYTES
        else reader.read(entry)
        for name, entry in entries.items()
    }
    try:
        yield state
    except Exception:
        if reader.failure is None:
            raise
    finally:
        state.clear()
    if reader.failure is not None:
        raise reader.failure

    if any(reference() is not None for reference in family):
        gc.collect()  # so that nothing is read for a dict that is only waiting to be collected
    survivors = [lazy for reference in family if (lazy := reference()) is not None]
    family.clear()
    for lazy in survivors:
        value = lazy.whole().detach()
        is_parameter = isinstance(lazy, torch.nn.Parameter)
        torch.utils.swap_tensors(lazy, torch.nn.Parameter(value, lazy.requires_grad) if is_parameter else value)


def _unread(value: object) -> bool:
    return isinstance(value, LazyTensor) and value.value is None


def _can_fill(out: Tensor, entry: TensorEntry) -> bool:
    plain = type(out) in (Tensor, torch.nn.Parameter) and not out.is_meta
    return plain and out.shape == entry.shape and out.is_contiguous()
