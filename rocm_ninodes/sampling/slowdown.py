"""Noticing that equal calls of a model have become much slower in the course of one run."""

from collections.abc import Hashable, Iterable
from statistics import median
from typing import NamedTuple

FACTOR = 1.5
_LEAST_LOSS, _LEAST_SHARE = 5.0, 0.1
"""In seconds, and of the run. Less than either is not worth a word."""


class Pass(NamedTuple):
    """One call of a model."""

    work: Hashable
    """The same for calls that do the same."""
    step: int
    seconds: float


class Slowdown(NamedTuple):
    """Of one run."""

    step: int
    after_seconds: float
    """These two say when it began."""
    factor: float
    lost_seconds: float


def slowdown(passes: Iterable[Pass]) -> Slowdown | None:
    """Each pass is set against the quickest equal one before it, so a slow first pass is no slowdown.

    One slow pass between usual ones is a hiccup. A slow last one counts, as a clip may have only four.
    """
    quickest: dict[Hashable, float] = {}
    streaks: list[list[Slowdown]] = [[]]
    elapsed = 0.0
    for work, step, seconds in passes:
        if (usual := quickest.get(work)) and seconds >= FACTOR * usual:
            streaks[-1].append(Slowdown(step, elapsed, seconds / usual, seconds - usual))
        elif usual:
            streaks.append([])
        quickest[work], elapsed = min(seconds, usual or seconds), elapsed + seconds
    slow = [found for streak in streaks if len(streak) > 1 or streak is streaks[-1] for found in streak]
    if (lost := sum(found.lost_seconds for found in slow)) < max(_LEAST_LOSS, _LEAST_SHARE * elapsed):
        return None
    return slow[0]._replace(factor=median(found.factor for found in slow), lost_seconds=lost)
