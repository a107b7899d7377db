"""Tying a trace to the operations that ran. Today's code does the same work again, wherever its files now lie."""

import runpy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..accuracy import RESULT, error_of
from ..layout import PACK
from .trace import Trace
from .tracer import Tracer

_SAMPLES = 2048
_PAIRS = PACK / "benchmarks" / "pairs.py"
"""Always our own, and never code that lies beside a stranger's ledger."""


def sample_of(result: Tensor) -> list[float]:
    """Evenly spaced values, as a trace holds them."""
    return list(result.flatten()[:: result.numel() // _SAMPLES | 1].tolist())


def can_repeat(entry: str) -> bool:
    """Whether this clone knows an entry's work."""
    return entry in _pairs()


def change_since(entry: str, trace: Trace) -> str | None:
    """How today's optimized side differs from its trace."""
    if not can_repeat(entry):
        return None
    tracer, output = _today(entry)
    if tracer.counts()["flops"] != trace.metrics()["flops"]:
        return "today's code does another amount of arithmetic"
    # Another torch may break the same work into other operations.
    if trace.metadata.get("torch") == torch.__version__ and trace.metadata.get("arithmetic") not in (
        None,
        tracer.digest(),
    ):
        return "today's code runs other operations"
    if len(output) == len(trace.output) and RESULT["fp32"].breach(
        error_of(torch.tensor(output), torch.tensor(trace.output))
    ):
        return "today's code gives another result"
    return None


@cache
def _pairs() -> dict[str, Any]:
    return dict(runpy.run_path(str(_PAIRS))["PAIRS"]) if _PAIRS.is_file() else {}


@cache
def _today(entry: str) -> tuple[Tracer, list[float]]:
    with torch.inference_mode(), _pairs()[entry]() as pair:
        pair.optimized()  # constants are made once
        with Tracer() as tracer:
            result = pair.optimized()
    return tracer, sample_of(result)
