"""Timing alternatives against each other, once."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from ..accuracy import is_close
from ..device.tuning_time import as_tuning
from ..errors import KernelError, is_out_of_memory
from ..hardware import synchronize
from ..latents import is_finite
from ..log import logger
from ..records.journal import decision
from ..store import Store

Entrant = Callable[[], Callable[[], Tensor]]
"""Does the preparation that every real use would do, and returns a function that computes one sample."""

Times = dict[str, Any]
"""By entrant: the seconds to prepare and for one sample, or None if it failed."""

Finals = Literal["none", "contenders", "with the reference"]
"""Who runs again after the first heat."""

NOISE = "noise"
"""In stored times, the key under which each entrant has the spread of its runs, as a share of its time."""
LEAST_GAIN = 0.03
_CONTENDING = 1.4
_Result = TypeVar("_Result")


def times_for(
    store: Store,
    key: str,
    entrants: Mapping[str, Entrant],
    samples: float,
    device: torch.device,
    checkpoint: Callable[[], None],
    coarse: Collection[str],
    finals: Finals,
    is_right: Callable[[Tensor], bool] | None = None,
) -> Times | None:
    """The stored times, after a race if there are none. None if the sample is not finite, and so can judge nothing.

    The first entrant is the reference: another that fails or disagrees with it is never chosen. Times are
    stored, not winners, so one race serves every size. `checkpoint` may raise to cancel. The entrants in
    `coarse` round their operands to fp16.
    Where the reference may itself be the inexact one, `is_right` has the last word on a result that disagrees.
    """
    if _is_complete(stored := store.get(key), entrants):
        return dict(stored)
    with as_tuning():
        times = _race(key, entrants, samples, device, checkpoint, coarse, finals, is_right)
    if _is_complete(theirs := store.get(key), entrants):  # another ComfyUI has raced meanwhile
        return dict(theirs)
    if times is not None:
        store.put(key, times)
    return times


def quickest(times: Times, samples: float) -> str:
    """The entrant that is first to finish a job the size of `samples` samples, preparation included."""
    totals = _totals(times, samples)
    return min(totals, key=totals.__getitem__)


@decision("race", outward=True)
def clear_winner(key: str, names: Sequence[str], times: Mapping[str, Any], samples: float) -> str:
    """The first of `names`, unless another beats it by more than their runs' noise.

    `times` is what the store holds under `key`. A capture keeps both, so that a replay makes the same choice.
    """
    totals, noise = _totals({name: times[name] for name in names}, samples), times.get(NOISE, {})
    usual = totals[names[0]]
    margins = {name: LEAST_GAIN + noise.get(names[0], 0) + noise.get(name, 0) for name in totals}
    clear = [name for name in totals if totals[name] < usual * (1 - margins[name])]
    return min(clear, key=totals.__getitem__, default=names[0])


def _race(
    key: str,
    entrants: Mapping[str, Entrant],
    samples: float,
    device: torch.device,
    checkpoint: Callable[[], None],
    coarse: Collection[str],
    finals: Finals,
    is_right: Callable[[Tensor], bool] | None,
) -> Times | None:
    def timed(action: Callable[[], _Result]) -> tuple[_Result, float]:
        checkpoint()
        synchronize(device)
        started = time.perf_counter()
        result = action()
        synchronize(device)
        return result, time.perf_counter() - started

    def heat(name: str, runs: int) -> tuple[Tensor, list[float]]:
        run, preparation = timed(entrants[name])
        result, first = timed(run)
        result = result.clone()
        laps[name] += [timed(run)[1] for _ in range(runs)]
        seconds = min(laps[name][-runs:])
        return result, [preparation + max(first - seconds, 0.0), seconds]

    first, *others = entrants
    times: Times = {}
    laps: dict[str, list[float]] = {name: [] for name in entrants}
    reference, times[first] = heat(first, 1)
    if not is_finite(reference):
        return None
    for name in others:
        try:
            result, times[name] = heat(name, 1)
            agrees = is_close(result, reference, torch.float16 if name in coarse else result.dtype)
            if not (agrees or (is_right and result.shape == reference.shape and is_right(result))):
                raise ArithmeticError("its result differs from the reference")
        except (RuntimeError, AttributeError, ArithmeticError, TypeError, ValueError) as error:
            if isinstance(error, KernelError) or is_out_of_memory(error):
                raise  # says nothing about this entrant alone, so it must not be stored
            logger.warning("ROCm Ninodes will not use %s for %s on this device: %s", name, key, error)
            times[name] = None

    # A first heat also pays for loading kernels, so those that might win at some size run again.
    finishers = {name: pair for name, pair in times.items() if pair is not None}
    best = min(seconds for _, seconds in finishers.values())
    for name, pair in finishers.items():
        contends = pair[1] <= _CONTENDING * best or name == quickest(times, samples)
        if (contends and finals != "none") or (name == first and finals == "with the reference"):
            times[name] = list(map(min, pair, heat(name, 2)[1]))
    return {**times, NOISE: {name: median(laps[name]) / max(min(laps[name]), 1e-9) - 1 for name in finishers}}


def _totals(times: Times, samples: float) -> dict[str, float]:
    return {name: pair[0] + samples * pair[1] for name, pair in times.items() if pair is not None}


def is_race(times: Any) -> bool:
    """Whether a stored value is a race's times, whoever may have edited the file."""

    def are_seconds(values: Iterable[Any]) -> bool:
        return all(isinstance(value, int | float) and 0 <= value < math.inf for value in values)

    if not isinstance(times, dict) or not isinstance(noise := times.get(NOISE, {}), dict):
        return False
    pairs = [pair for name, pair in times.items() if name != NOISE and pair is not None]
    return are_seconds(noise.values()) and all(
        isinstance(pair, list) and len(pair) == 2 and are_seconds(pair) for pair in pairs
    )


def _is_complete(times: Any, entrants: Mapping[str, Entrant]) -> bool:
    return is_race(times) and entrants.keys() <= times.keys() and times[next(iter(entrants))] is not None
