"""The checks that also measure: the device's rates, and a whole decode in each precision."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..accuracy import error_of, result_bound
from ..device.blas import LIBRARIES, is_in_use, no_switch, preferring
from ..device.trials import SkippedError, WrongError
from ..hardware import synchronize
from ..policy import DTYPES, MIXED, policy_for
from ..store import store_for
from ..vae.engine import run_plan
from ..vae.plain import run_plainly
from ..vae.plan import Job, make_plan, weight_shapes
from .rig import Check, Rig
from .seeded import flux_decoder, seeded

PLAIN, BANDWIDTH = "decode plain bf16", "bandwidth"
_RUNS = 3


def checks() -> Iterator[Check]:
    """Each returns "tflops", "gb_per_second", or a decode's "seconds" and "error"."""
    for precision in DTYPES:
        yield Check(f"rate {precision}", partial(_rate, precision, None), optional=True)
        yield from (Check(f"rate {precision} {name}", partial(_rate, precision, name), True) for name in LIBRARIES)
    yield Check(BANDWIDTH, _bandwidth)
    yield Check(PLAIN, _plain_decode, optional=True)
    yield from (
        Check(f"decode {precision}", partial(_decode, precision)) for precision in ("fp32", MIXED, "bf16", "fp16")
    )


def decode_size(full: bool) -> tuple[int, int]:
    """The decoder's width, and the picture's edge."""
    return (128, 512) if full else (32, 64)


def _timed(rig: Rig, work: Callable[[], Tensor]) -> tuple[Tensor, list[float]]:
    """The last result, and the times of the runs after one to warm up."""
    seconds = []
    for _ in range(1 + _RUNS):
        synchronize(rig.device)
        started = time.perf_counter()
        result = work()
        synchronize(rig.device)
        seconds.append(max(time.perf_counter() - started, 1e-9))
    return result, seconds[1:]


def _rate(precision: str, library: str | None, rig: Rig) -> dict[str, Any]:
    if library and not (torch.version.hip and rig.device.type == "cuda"):
        raise SkippedError("it needs ROCm")
    if library and not is_in_use(library) and (objection := no_switch(library, rig.device, lambda: None)):
        raise SkippedError(objection)
    size = 4096 if rig.full else 256
    matrix = seeded("matrix", size, size).to(rig.device, DTYPES[precision])
    with preferring(library) if library else nullcontext():
        _, seconds = _timed(rig, lambda: matrix @ matrix.T)
    return {"tflops": 2 * size**3 / min(seconds) / 1e12, "size": size}


def _bandwidth(rig: Rig) -> dict[str, Any]:
    source, target = torch.ones(2, (128 if rig.full else 16) << 20, device=rig.device)
    return {"gb_per_second": 2 * source.nbytes / min(_timed(rig, lambda: target.copy_(source))[1]) / 1e9}


@cache
def _reference(device: torch.device, full: bool) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """A latent, the weights, and the picture that plain torch makes in fp32."""
    width, edge = decode_size(full)
    weights = {name: weight.to(device) for name, weight in flux_decoder(width).items()}
    latent = seeded("latent", 1, 1, edge // 8, edge // 8, 16)
    return latent, weights, _plainly(weights, latent)


def _plainly(weights: dict[str, Tensor], latent: Tensor) -> Tensor:
    return _pixels(run_plainly("KL decode", weights, latent.to(weights["decoder.conv_in.bias"])).float().cpu())


def _pixels(frames: Tensor) -> Tensor:
    return ((frames + 1) / 2).clamp(0, 1)


def _figures(seconds: list[float], error: float) -> dict[str, Any]:
    return {"seconds": median(seconds), "spread": (max(seconds) - min(seconds)) / median(seconds), "error": error}


def _plain_decode(rig: Rig) -> dict[str, Any]:
    latent, stored, expected = _reference(rig.device, rig.full)
    weights = {name: weight.bfloat16() for name, weight in stored.items()}
    result, seconds = _timed(rig, partial(_plainly, weights, latent))
    return _figures(seconds, error_of(result, expected).largest)


def _decode(precision: str, rig: Rig) -> dict[str, Any]:
    latent, stored, expected = _reference(rig.device, rig.full)
    dtype, mixed = DTYPES.get(precision, torch.float32), precision == MIXED
    weights = {name: weight.to(dtype) for name, weight in stored.items()}
    job = Job("KL decode", weight_shapes(weights), tuple(latent.shape), dtype, torch.float32, rig.device.type, mixed)
    plan, store, kernels = make_plan(job, policy_for(rig.hardware)), store_for(rig.hardware), rig.kernels(precision)
    algorithms: dict[str, int] = {}

    def decode() -> Tensor:
        outcome = run_plan(plan, weights, latent, rig.device, store=store, kernels=kernels, finish=_pixels)
        algorithms.update(outcome.algorithms)
        return outcome.output

    result, seconds = _timed(rig, decode)
    error = error_of(result, expected)
    if breach := result_bound([precision]).breach(error):
        raise WrongError(f"it has {breach}")
    return {**_figures(seconds, error.largest), "algorithms": algorithms}
