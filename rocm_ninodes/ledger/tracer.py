"""Recording every torch operation of a run, with its time, its arithmetic and the bytes that it touches."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..bench.gauges import flop_counter
from ..device.operands import READS, stored_bytes
from .trace import TracedCall

_WRITE_ONLY = ("copy_", "zero_", "fill_")


class Tracer(TorchDispatchMode):
    """For a CPU, where an operation is over when its call returns."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[TracedCall] = []
        self._calls: list[str] = []
        self._formulas = flop_counter().flop_registry
        self._origin = time.perf_counter_ns()

    def as_one(self, name: str, moved: int, work: Callable[[], object]) -> None:
        """Record work that torch does not see as one operation, such as a fused kernel."""
        with _disable_current_modes():
            start = self._now()
            work()
            self.operations.append(TracedCall(name, start, self._now(), 0, moved))

    def counts(self) -> dict[str, int]:
        """Of the run so far. A wait is a value that Python reads, for which it would wait on a GPU."""
        waits = sum(operation.name in READS for operation in self.operations)
        return {
            "operations": len(self.operations),
            "bytes": sum(operation.bytes for operation in self.operations),
            "flops": sum(operation.flops for operation in self.operations),
            "waits": waits,
        }

    def digest(self) -> str:
        """Of each operation with its shapes, dtypes and plain numbers. A change of arithmetic changes it."""
        return hashlib.sha256("\n".join(sorted(self._calls)).encode()).hexdigest()[:16]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formula = kwargs or {}, self._formulas.get(func._overloadpacket)
        if formula is None:
            with self:
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        start = self._now()
        result = func(*args, **kwargs)
        end, name = self._now(), func._overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            given = {key: value for key, value in kwargs.items() if key != "out"}
            overwrites = name in _WRITE_ONLY or given.get("beta") == 0
            touched = (leaf for leaf in tree_leaves((args[overwrites:], given, result)) if isinstance(leaf, Tensor))
            flops = formula(*args, **given, out_val=result) if formula else 0
            self.operations.append(TracedCall(name, start, end, flops, sum(map(stored_bytes, touched))))
            self._calls.append(f"{name} {[_described(leaf) for leaf in tree_leaves((args, given))]}")
        return result

    def _now(self) -> int:
        return time.perf_counter_ns() - self._origin


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype
    return value if isinstance(value, int | float | str | torch.dtype) else None
