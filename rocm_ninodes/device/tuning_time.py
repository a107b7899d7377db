"""The time that goes into trials and races, which is spent once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_seconds: ContextVar[float] = ContextVar("rocm_ninodes_tuning_seconds", default=0.0)


def tuning_seconds() -> float:
    """The total of the current context so far. The difference of two readings is the share of the work between."""
    return _seconds.get()


@contextmanager
def as_tuning() -> Iterator[None]:
    """Count a block as tuning. A block within another counts once."""
    before = _seconds.get()
    started = time.perf_counter()
    try:
        yield
    finally:
        _seconds.set(before + time.perf_counter() - started)
