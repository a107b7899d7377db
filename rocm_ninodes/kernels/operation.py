"""How a kernel is declared. Its source is Triton's language, annotated with the types below.

Declaring one does not import Triton: `compiler.jitted` gives a source its `tl` when it is compiled or interpreted.
"""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypeVar

from torch import Tensor

from ..policy import MIXED

ALIGNMENT = 16
"""An aligned integer is a multiple of this, and an aligned tensor starts on as many bytes."""
INTERPRETED = False
"""Within a source, whether Triton's interpreter runs it."""
SMALL_TENSORS = ("small_tensors", True)
"""Among a setting's options, the promise that no tensor of a launch spans MOST_SMALL_BYTES."""
MOST_SMALL_BYTES = 2**31 - 1
Grid = tuple[int, int, int]
Launch = Callable[..., None]
"""Takes a grid, then the kernel's arguments. It neither allocates nor waits, so a graph can hold it."""
Draw = Callable[..., dict[str, Tensor]]
"""Takes shapes by argument name, and gives noise in each argument's dtype."""
Calls = Iterator[dict[str, Any]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Argument(NamedTuple):
    """What the compiler may take for granted."""

    kind: str
    """In Triton's notation, or "*stored" for a run's activations, or "*operand" for the 16 bits that it multiplies."""
    aligned: bool = False
    contiguous: bool = True
    """If not, other arguments give the tensor's strides, and only the last must be 1."""


constexpr = Annotated[Any, Argument("constexpr")]
"""Triton's interpreter knows a constant by this very name."""
Int = Annotated[Any, Argument("i32")]
AlignedInt = Annotated[Any, Argument("i32", aligned=True)]
Long = Annotated[Any, Argument("i64")]
AlignedLong = Annotated[Any, Argument("i64", aligned=True)]
Float = Annotated[Any, Argument("fp32")]
Floats = Annotated[Any, Argument("*fp32")]
AlignedFloats = Annotated[Any, Argument("*fp32", aligned=True)]
StridedFloats = Annotated[Any, Argument("*fp32", aligned=True, contiguous=False)]
Stored = Annotated[Any, Argument("*stored")]
AlignedStored = Annotated[Any, Argument("*stored", aligned=True)]
StridedStored = Annotated[Any, Argument("*stored", aligned=True, contiguous=False)]
Operands = Annotated[Any, Argument("*operand", aligned=True)]
StridedOperands = Annotated[Any, Argument("*operand", aligned=True, contiguous=False)]
Words = Annotated[Any, Argument("*i32", aligned=True)]
Value = Annotated[Any, Argument("value")]
"""Anything that one source passes to another."""


def source(function: _Function) -> _Function:
    """Marks a function in Triton's language."""
    function.is_source = True  # type: ignore[attr-defined]
    return function


def callees(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The other sources that a source calls, by name."""
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in found.items() if callable(value) and hasattr(value, "is_source")}


class Work(NamedTuple):
    """What one launch costs on paper. Lanes that a tile leaves idle are paid for."""

    moved: float
    """Bytes read and written."""
    flops: float = 0
    operand_bytes: int = 4


class Setting(NamedTuple):
    """One way to compile an operation."""

    dtype: str
    """A `precision`."""
    blocks: tuple[int, ...]
    """Its constant arguments, in order."""
    warps: int
    stages: int = 1
    """With 2, a loop loads its next operands while it multiplies."""
    options: tuple[tuple[str, object], ...] = ()
    """Further ones for Triton's compiler, each as its name and value."""


@dataclass(frozen=True, eq=False)
class Operation:
    """All that is known of a kernel. `grid` and `work` take a launch's arguments and constants as attributes."""

    source: Callable[..., None]
    reference: Callable[..., None]
    """The same in plain torch. It takes arguments and constants by name."""
    settings: Sequence[Setting]
    grid: Callable[[Any], Grid]
    work: Callable[[Any], Work]
    trials: Callable[["Variant", Draw], Calls]
    """Launches on odd sizes, which a variant must get right before it is used."""
    lanes: str = ""
    """The constant that spans a layer's channels, if the best setting depends on those."""

    @property
    def name(self) -> str:
        """Also its symbol in a code object."""
        return self.source.__name__

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        """In order. The constants come last."""
        listed = inspect.signature(self.source).parameters.values()
        return {item.name: item.annotation.__metadata__[0] for item in listed}

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of its run-time arguments, in order."""
        return tuple(name for name, argument in self.arguments.items() if argument.kind != "constexpr")

    @cached_property
    def variants(self) -> tuple["Variant", ...]:
        """One for each setting."""
        names = [name for name in self.arguments if name not in self.parameters]
        return tuple(Variant(self, setting, dict(zip(names, setting.blocks, strict=True))) for setting in self.settings)

    @cached_property
    def digest(self) -> str:
        """Of all in its file that decides what its code objects hold."""

        def text(function: Callable[..., Any]) -> str:
            return inspect.getsource(function) + "".join(map(text, callees(function).values()))

        declared = [tuple(part) for part in (*self.arguments.values(), *self.settings)]
        return hashlib.sha256(f"{text(self.source)}{declared}".encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Variant:
    """One compiled form of an operation."""

    operation: Operation = field(repr=False)
    setting: Setting
    constants: Mapping[str, int]

    @property
    def dtype(self) -> str:
        """A `precision`."""
        return self.setting.dtype

    @cached_property
    def name(self) -> str:
        """Unique, and fit for a file name."""
        return f"{self.operation.name}-{self.dtype}-{'x'.join(map(str, self.setting.blocks))}"

    def argument_type(self, name: str) -> str:
        """In Triton's notation."""
        stored, operand = ("fp32", "fp16") if self.dtype == MIXED else (self.dtype, self.dtype)
        kind = self.operation.arguments[name].kind
        return {"*stored": f"*{stored}", "*operand": f"*{operand}"}.get(kind, kind)

    def grid(self, arguments: Mapping[str, Any]) -> Grid:
        """How many programs a launch needs."""
        return self.operation.grid(SimpleNamespace(**arguments, **self.constants))

    def work(self, arguments: Mapping[str, Any]) -> Work:
        """What a launch costs on paper."""
        return self.operation.work(SimpleNamespace(**arguments, **self.constants))

    def reference(self, *arguments: object) -> None:
        """Do in plain torch what a launch with these arguments does."""
        self.operation.reference(**dict(zip(self.operation.parameters, arguments, strict=True)), **self.constants)

    def cost(self, channels: int) -> float:
        """Relative time for a layer with `channels` (for a product, its outputs). It orders the variants of a race.

        Every lane is paid for, idle or not. A program costs about 8 lanes more: to set itself up or, in a product,
        to read its rows once again.
        """
        lanes = self.constants.get(self.operation.lanes, 1)
        return math.ceil(channels / lanes) * (lanes + 8)


def digest_of(operations: Iterable[Operation]) -> str:
    """It changes with any one's source."""
    return hashlib.sha256("".join(operation.digest for operation in operations).encode()).hexdigest()


def cdiv(count: int, block: int) -> int:
    """How many blocks cover `count`."""
    return -(-count // block)


def padded(count: int, block: int) -> int:
    """`count`, rounded up to whole blocks."""
    return cdiv(count, block) * block
