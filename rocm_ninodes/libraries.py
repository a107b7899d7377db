"""ROCm's two BLAS libraries. Neither always wins, so a candidate that calls one also races under the other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from .candidates import Candidate

LIBRARIES = {"rocblas": "cublas", "hipblaslt": "cublaslt"}
"""Torch calls them by the names of NVIDIA's."""
_Run = TypeVar("_Run")


@contextmanager
def preferring(library: str) -> Iterator[None]:
    """Let a block's products use one of LIBRARIES, and put torch's setting back."""
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(LIBRARIES[library])
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)


def no_switch(library: str, device: torch.device) -> str | None:
    """Why it would change nothing to prefer a library."""
    if device.type != "cuda" or not torch.version.hip:
        return "it needs ROCm"
    in_use = str(torch.backends.cuda.preferred_blas_library()).lower().endswith(LIBRARIES[library])
    return "torch uses that library already" if in_use else None


def in_each_library(candidate: Candidate[_Run]) -> list[Candidate[_Run]]:
    """A candidate, and its twins under each library.

    Its `run` returns the function that multiplies, and the first part of its case has the `device`.
    """

    def twin(library: str) -> Candidate[_Run]:
        def run(*arguments: Any) -> Any:
            return preferring(library)(prepare(*arguments))

        def objection(*case: Any) -> str | None:
            return no_switch(library, case[0].device) or candidate.objection(*case)

        return replace(candidate, name=f"{candidate.name}+{library}", run=run, objection=objection)  # type: ignore[arg-type]

    prepare: Any = candidate.run
    return [candidate, *map(twin, LIBRARIES)]
