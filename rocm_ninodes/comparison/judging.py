"""Judging a run: whether its result is stock's, and whether its time differs from stock's beyond the noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from torch import Tensor

from ..accuracy import Bound, error_of
from ..latents import is_finite

ALLOWED = 0.05
"""The share by which two times may differ and still count as the same."""


@dataclass(frozen=True)
class Likeness:
    """How near a result is to its reference."""

    largest: float | None = None
    """The largest difference, as a share of the full range. None if the two cannot be compared."""
    psnr: float | None = None
    """In dB, if they differ."""
    fault: str | None = None
    """How the result is beyond its bound, or no result at all."""
    cause: str = ""
    """What is known to have moved it beyond that bound, as a phrase."""
    stock_is_black: bool = False
    """Whether stock gave a black picture and we did not."""
    rounding: str = "rounding"
    """What the bound allows for."""


def likeness_of(result: Tensor | None, reference: Tensor | None, bound: Bound | None) -> Likeness:
    """Without a `bound` a result need only be finite and have the reference's shape."""
    if result is None or reference is None:
        return Likeness(fault=None if result is reference else "gave another kind of result")
    if result.shape != reference.shape:
        return Likeness(fault=f"gave the shape {list(result.shape)} in place of {list(reference.shape)}")
    if not is_finite(result):
        return Likeness(fault="gave NaN or infinity")
    if not (result.numel() and is_finite(reference)):
        return Likeness()
    error = error_of(result, reference)
    largest = error.largest
    psnr = -10 * math.log10(max(float((result - reference).square().mean()), 1e-30)) if largest else None
    if bound and bound.rms < math.inf:  # a picture's mean brightness says nothing of how it may differ
        error = error_of(result - reference.mean(), reference - reference.mean())
    breach = bound.breach(error) if bound else None
    return Likeness(largest, psnr, breach and f"has {breach}")


def spread(values: Sequence[float]) -> float:
    """The range of some runs, as a share of their median."""
    return (max(values) - min(values)) / median(values) if median(values) else 0.0


def is_slower(old: Sequence[float], new: Sequence[float], drift: float = 1.0) -> bool:
    """Whether `new` is over 5% slower than `old`, by more than the runs differ among themselves.

    `drift` is how much slower stock has become meanwhile, which is the machine's doing and not ours.
    """
    return median(new) / median(old) / max(1.0, drift) - 1 > max(ALLOWED, spread(old) + spread(new))


def differs(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two sets of times differ by more than the noise."""
    return is_slower(first, second) or is_slower(second, first)


def is_noisy(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the medians of two sets of times differ, but by less than the runs do among themselves."""
    return differs([median(first)], [median(second)]) and not differs(first, second)
