"""Judging what a measured node gave, in every run, by the bound that suits the precisions compared."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ..accuracy import Bound, error_of, result_bound, sampled_bound
from ..latents import is_finite


def bound_for(records: Iterable[Mapping[str, Any]]) -> Bound:
    """For two variants, from what the probe saw of all their nodes. A node inherits the rounding of earlier ones."""
    samplers: list[str] = []
    vaes: list[str] = []
    for record in records:
        (samplers if record["samples"] else vaes).extend(record["precisions"])
    return sampled_bound(samplers, vaes) if samplers else result_bound(vaes)


def fault_of(result: Tensor | None, reference: Tensor | None, bound: Bound | None) -> str | None:
    """What is wrong with a result. Without a `bound` it need only be finite and have the reference's shape."""
    if result is None or reference is None:
        return None if result is reference else "gave another kind of result"
    if result.shape != reference.shape:
        return f"gave the shape {list(result.shape)} in place of {list(reference.shape)}"
    if not is_finite(result):
        return "gave NaN or infinity"
    if bound is None or not is_finite(reference):
        return None
    if bound.rms < math.inf:  # a picture's mean brightness says nothing of how it may differ
        result, reference = result - reference.mean(), reference - reference.mean()
    breach = bound.breach(error_of(result, reference))
    return breach and f"has {breach}"


def difference(result: Tensor | None, reference: Tensor | None) -> float | None:
    """The largest one, if the two can be compared."""
    if result is None or reference is None or not result.numel():
        return None
    largest = error_of(result, reference).largest
    return largest if math.isfinite(largest) else None


def psnr(result: Tensor | None, reference: Tensor | None) -> float | None:
    """In dB, for pictures that differ."""
    if result is None or reference is None or not difference(result, reference):
        return None
    return -10 * math.log10(max(float((result - reference).square().mean()), 1e-30))
