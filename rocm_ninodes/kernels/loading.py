"""From a variant to a function that launches it."""

import os
from collections.abc import Callable, Sequence

from ..device.subprocess import SKIPPED, Verdict
from ..device.trials import SkippedError
from ..store import kernel_dir
from .cache import compile_missing, read
from .operation import Variant

Launch = Callable[..., None]
"""Takes a grid of three sizes, then the kernel's arguments. It neither allocates nor waits, so a graph can hold it."""


def is_interpreted() -> bool:
    """Whether Triton runs kernels in Python, on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def precompile(variants: Sequence[Variant], target: str, checkpoint: Callable[[], None]) -> dict[Variant, Verdict]:
    """Fill the cache, with one start of the compiler for many. Returns the verdicts of those that are not usable."""
    if is_interpreted():
        return {}
    failed = compile_missing(variants, target, kernel_dir(), checkpoint)
    for variant in variants:
        if (entry := read(variant, target, kernel_dir())) and entry.fault:
            failed[variant] = {"status": SKIPPED, "reason": f"with this Triton it {entry.fault}"}
    return failed


def load(variant: Variant, target: str) -> Launch:
    """After `precompile`. Raises SkippedError if that has left no code object."""
    from .compiler import launcher

    if is_interpreted():
        return launcher(variant)
    if (entry := read(variant, target, kernel_dir())) is None:
        raise SkippedError("its code object has gone from the cache")
    return launcher(variant, entry.binary, entry.metadata)
