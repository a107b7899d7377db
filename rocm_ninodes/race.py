"""Timing alternatives against each other, once."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .hardware import synchronize
from .latents import is_finite
from .log import logger
from .store import Store

Entrant = Callable[[], Callable[[], Tensor]]
"""Does the preparation that every real use would do, and returns a function that computes one sample."""

_RUNS = 4
_HOPELESS = 2.5
_Result = TypeVar("_Result")


def fastest(
    store: Store,
    key: str,
    entrants: Mapping[str, Entrant],
    samples: float,
    device: torch.device,
    checkpoint: Callable[[], None] = lambda: None,
) -> str:
    """The entrant that is quickest for a job the size of `samples` samples, preparation included.

    The first entrant is the reference: another that fails or disagrees with it is never chosen. Times are
    stored, not winners, so one race serves every size. `checkpoint` may raise to cancel.
    """
    times = store.get(key)
    if not _is_complete(times, entrants):
        times = _race(key, entrants, device, checkpoint)
        if times is None:
            return next(iter(entrants))
        store.put(key, times)
    finishers = [name for name in entrants if times[name] is not None]
    return min(finishers, key=lambda name: times[name][0] + samples * times[name][1])


def agrees(result: Tensor, reference: Tensor, tolerance: float) -> bool:
    """Whether two results differ by at most `tolerance` times the reference's largest value."""
    if result.shape != reference.shape:
        return False
    reference = reference.float()
    return bool((result.float() - reference).abs().max() <= tolerance * reference.abs().max())


def _race(
    key: str, entrants: Mapping[str, Entrant], device: torch.device, checkpoint: Callable[[], None]
) -> dict[str, list[float] | None] | None:
    """Each entrant's preparation and sample times. None if the sample is not finite, and so can judge nothing."""

    def timed(action: Callable[[], _Result]) -> tuple[_Result, float]:
        synchronize(device)
        started = time.perf_counter()
        result = action()
        synchronize(device)
        return result, time.perf_counter() - started

    times: dict[str, list[float] | None] = {}
    reference, best = None, math.inf
    for name, entrant in entrants.items():
        checkpoint()
        try:
            (run, result), first = timed(partial(_start, entrant))
            if reference is None:
                if not is_finite(result):
                    return None
                reference = result.clone()
            elif not agrees(result, reference, max(1e-4, 8 * torch.finfo(result.dtype).eps)):
                raise ArithmeticError("its result differs from the reference")
        except torch.cuda.OutOfMemoryError:
            raise  # says nothing about the entrant, so it must not be stored
        except (RuntimeError, AttributeError, ArithmeticError, TypeError, ValueError) as error:
            if not times:
                raise
            logger.warning("ROCm Ninodes will not use %s for %s on this device: %s", name, key, error)
            times[name] = None
            continue
        seconds = math.inf
        for _ in range(_RUNS):
            checkpoint()
            seconds = min(seconds, timed(run)[1])
            if seconds > _HOPELESS * best:
                break
        del run, result
        if device.type != "cpu":  # the first start included loading its kernels
            first = min(first, timed(partial(_start, entrant))[1])
        times[name], best = [max(first - seconds, 0.0), seconds], min(best, seconds)
    return times


def _start(entrant: Entrant) -> tuple[Callable[[], Tensor], Tensor]:
    run = entrant()
    return run, run()


def _is_complete(times: Any, entrants: Mapping[str, Entrant]) -> bool:
    def is_pair(value: Any) -> bool:
        return isinstance(value, list) and len(value) == 2 and all(isinstance(item, int | float) for item in value)

    return (
        isinstance(times, dict)
        and all(name in times and (times[name] is None or is_pair(times[name])) for name in entrants)
        and is_pair(times[next(iter(entrants))])
    )
