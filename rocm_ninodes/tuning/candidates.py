"""A way of doing one piece of work, be it a convolution, a product or an attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ..device.blas import LIBRARIES, no_switch, preferring

_Run = TypeVar("_Run")
_Candidate = TypeVar("_Candidate", bound="Candidate[Any]")


@dataclass(frozen=True)
class Candidate(Generic[_Run]):
    """Its name is part of the race store's format."""

    name: str
    run: _Run
    """How it runs. Each kind of work has its own signature."""
    reference: str
    """The candidate whose result it must match. That one applies to every case, and names itself."""
    objection: Callable[..., str | None] = lambda *case: None
    """Given the case: why it does not apply, or None."""
    coarse: bool = False
    """Whether it rounds its operands to fp16, and so is held to fp16's bound even in an fp32 result."""
    kernel: bool = False
    """Whether it launches our own kernels."""
    tiling_of: str = ""
    """The base name of this tile variant, under which a run's outcome counts it."""

    @property
    def label(self) -> str:
        """What a person reads."""
        return self.tiling_of or self.name


def applicable(candidates: Sequence[_Candidate], *case: object) -> list[_Candidate]:
    """Those that apply to a case, in their order."""
    return [candidate for candidate in candidates if candidate.objection(*case) is None]


def in_each_tiling(count: int, make: Callable[[int], _Candidate]) -> list[_Candidate]:
    """A kernel's candidate once for each of its `count` tile settings, by their rank in the cost model."""
    first, *others = map(make, range(count))
    twins = (replace(twin, name=f"{twin.name}+tiles{at}", tiling_of=twin.name) for at, twin in enumerate(others, 2))
    return [first, *twins]


def in_each_library(candidate: _Candidate) -> list[_Candidate]:
    """A candidate, and its twins under each BLAS library.

    Its `run` returns the function that multiplies, and the first part of its case has a `device` and a `checkpoint`.
    """

    def twin(library: str) -> _Candidate:
        def run(*arguments: Any) -> Any:
            return preferring(library)(candidate.run(*arguments))

        def objection(*case: Any) -> str | None:
            return candidate.objection(*case) or no_switch(library, case[0].device, case[0].checkpoint)

        return replace(candidate, name=f"{candidate.name}+{library}", run=run, objection=objection)

    return [candidate, *map(twin, LIBRARIES)]
