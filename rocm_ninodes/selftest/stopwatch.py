"""Timing work on the device, beside what the paper clock gives for it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from unittest import mock

from ..hardware import synchronize
from ..kernels.launch import known
from ..kernels.operation import Grid, Launch, Variant
from .paper import PaperClock, kernel_step
from .rig import Rig

KernelTimes = dict[str, dict[str, float]]
"""By variant, of its largest launch: the "seconds", the "paper seconds", and its "flops" and "bytes"."""
RUNS = 3
_Result = TypeVar("_Result")


def timed(rig: Rig, work: Callable[[], _Result]) -> tuple[_Result, float]:
    """With the device idle before and after."""
    synchronize(rig.device)
    started = time.perf_counter()
    result = work()
    synchronize(rig.device)
    return result, max(time.perf_counter() - started, 1e-9)


def warm_runs(rig: Rig, work: Callable[[], _Result]) -> tuple[_Result, list[float]]:
    """The last result, and the times of the runs after one to warm up."""
    result, seconds = work(), []
    for _ in range(RUNS):
        result, time_taken = timed(rig, work)
        seconds.append(time_taken)
    return result, seconds


def on_paper(rig: Rig, work: Callable[[], object], kernels: KernelTimes) -> float:
    """Run warm work once more, for its seconds on paper. Each of our kernels is timed by itself, into `kernels`."""
    clock, launches = PaperClock(rig.device), known(rig.hardware, rig.device).launches

    def launch(variant: Variant, real: Launch, grid: Grid, *arguments: Any) -> None:
        step = kernel_step(variant, dict(zip(variant.operation.parameters, arguments, strict=True)))
        clock.seconds += step.seconds
        _, seconds = timed(rig, partial(real, grid, *arguments))
        found = {"seconds": seconds, "paper seconds": step.seconds, "flops": step.flops, "bytes": step.moved}
        kernels[variant.name] = larger_launch(found, kernels.get(variant.name, found))

    with (
        mock.patch.dict(launches, {variant: partial(launch, variant, real) for variant, real in launches.items()}),
        clock,
    ):
        work()
    return clock.seconds


def larger_launch(*launches: dict[str, float]) -> dict[str, float]:
    """Of equal ones, the quickest."""
    return max(launches, key=lambda launch: (launch["paper seconds"], -launch["seconds"]))
