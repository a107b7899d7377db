"""The checks that also measure: the device's rates, and a whole decode in each precision."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..capture.replay import difference
from ..hardware import synchronize
from ..libraries import LIBRARIES, preferring
from ..policy import DTYPES, MIXED, policy_for
from ..store import store_for
from ..vae.engine import run_plan
from ..vae.plan import Job, make_plan, weight_shapes
from .plain import PlainDecoder, seeded
from .rig import Check, Rig, SkippedError, WrongError

PLAIN, BANDWIDTH = "decode plain bf16", "bandwidth"
_RUNS = 3


def checks() -> Iterator[Check]:
    """Each returns "tflops", "gb_per_second", or a decode's "seconds" and "error"."""
    for precision in DTYPES:
        yield Check(f"rate {precision}", partial(_rate, precision, None), optional=True)
        yield from (Check(f"rate {precision} {name}", partial(_rate, precision, name), True) for name in LIBRARIES)
    yield Check(BANDWIDTH, _bandwidth)
    yield Check(PLAIN, _plain_decode, optional=True)
    yield from (Check(f"decode {each}", partial(_decode, each)) for each in ("fp32", MIXED, "bf16", "fp16"))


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
    decoder, latent = PlainDecoder(width, device, torch.float32), seeded("latent", 1, 1, edge // 8, edge // 8, 16)
    return latent, decoder.weights, _pixels(decoder(latent))


def _pixels(frames: Tensor) -> Tensor:
    return ((frames + 1) / 2).clamp(0, 1)


def _figures(seconds: list[float], error: float) -> dict[str, Any]:
    return {"seconds": median(seconds), "spread": (max(seconds) - min(seconds)) / median(seconds), "error": error}


def _plain_decode(rig: Rig) -> dict[str, Any]:
    latent, _, expected = _reference(rig.device, rig.full)
    decoder = PlainDecoder(decode_size(rig.full)[0], rig.device, torch.bfloat16)
    result, seconds = _timed(rig, lambda: _pixels(decoder(latent)))
    return _figures(seconds, difference(result, expected)[0])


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
    error, wrong = difference(result, expected, dtype, mixed=mixed)
    if wrong:
        raise WrongError(f"{wrong}, and the largest is {error:.1e}")
    return {**_figures(seconds, error), "algorithms": algorithms}
