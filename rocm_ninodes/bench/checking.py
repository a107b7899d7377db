"""Judging what a measured node gave, in every run, by a bound that suits the precisions compared."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

_EPSILONS = {"bf16": 2.0**-7, "fp16": 2.0**-10}
_LARGEST = {"fp32": 1e-4, "mixed": 1.5e-3}
_OVER_STEPS = 10
"""Steps feed each other, so a difference in rounding may grow by this factor in fp32."""
_SAMPLED = {"bf16": 0.25, "fp16": 0.1}
"""In 16 bits it grows without a sharp limit. Another picture altogether is at 1.4 on this scale."""


class Bound(NamedTuple):
    """On the "largest" or the "mean" difference, or on the "relative" one: its root mean square over the spread."""

    measure: str
    limit: float


def bound_for(records: Iterable[Mapping[str, Any]]) -> Bound:
    """For two variants, from what the probe saw of all their nodes. A node inherits the rounding of earlier ones."""
    found = [(precision, bool(each["samples"])) for each in records for precision in each["precisions"]]
    if sampled := [_SAMPLED[name] for name, samples in found if samples and name in _SAMPLED]:
        return Bound("relative", max(sampled))
    if narrow := [_EPSILONS[name] for name, _ in found if name in _EPSILONS]:
        return Bound("mean", 2 * max(narrow))
    growth = _OVER_STEPS if any(samples for _, samples in found) else 0
    return Bound("largest", _LARGEST["mixed" if ("mixed", False) in found else "fp32"] + growth * _LARGEST["fp32"])


def fault_of(result: np.ndarray | None, reference: np.ndarray | None, bound: Bound | None) -> str | None:
    """What is wrong with a result. Without a `bound` it need only be finite and have the reference's shape."""
    if result is None or reference is None:
        return None if result is reference else "gave another kind of result"
    if result.shape != reference.shape:
        return f"gave the shape {list(result.shape)} in place of {list(reference.shape)}"
    if not np.isfinite(result).all():
        return "gave NaN or infinity"
    if bound is None or not result.size or not np.isfinite(reference).all():
        return None
    errors, scale = np.abs(result - reference), max(1.0, float(np.abs(reference).max()))
    if bound.measure == "relative":
        found = math.sqrt(np.square(errors).mean()) / max(float(reference.std()), 1e-6)
    else:
        found = float(errors.max() if bound.measure == "largest" else errors.mean()) / scale
    return None if found <= bound.limit else f"has a {bound.measure} difference of {found:.2g}, above {bound.limit:.2g}"


def difference(result: np.ndarray | None, reference: np.ndarray | None) -> float | None:
    """The largest difference: in pixels of 0 to 1, or relative to the largest value if that is above 1."""
    if result is None or reference is None or result.shape != reference.shape or not result.size:
        return None
    largest = float(np.abs(result - reference).max() / max(1.0, np.abs(reference).max()))
    return largest if math.isfinite(largest) else None


def psnr(result: np.ndarray | None, reference: np.ndarray | None) -> float | None:
    """In dB, for pictures that differ."""
    if result is None or reference is None or not difference(result, reference):
        return None
    return -10 * math.log10(max(float(np.square(result - reference).mean()), 1e-30))
