"""What is measured: a case, and its variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..commands.server import Workflow


@dataclass(frozen=True)
class CaseVariant:
    """A workflow, and the conditions that the probe sets up around its measured nodes."""

    workflow: Workflow
    conditions: tuple[str, ...] = ()
    comparable: bool = True
    """Whether its result should be stock's. If not, it need only be the same in every run."""


@dataclass(frozen=True)
class Case:
    """The variants share their node ids, and are compared with the one called "stock"."""

    title: str
    weights: str
    variants: Mapping[str, CaseVariant]
    measured: Sequence[str]
    counted: bool = False
    """Whether one more run counts the floating-point operations."""
