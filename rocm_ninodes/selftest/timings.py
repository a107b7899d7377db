"""The device's own rates, and a whole decode of a picture and of a clip in each precision."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import lru_cache, partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..accuracy import error_of, result_bound
from ..comparison.judging import spread
from ..device.blas import LIBRARIES, is_in_use, no_switch, preferring
from ..device.trials import SkippedError, WrongError
from ..policy import DTYPES, MIXED, policy_for
from ..store import store_for
from ..vae.engine import run_plan
from ..vae.plain import run_plainly
from ..vae.plan import Job, make_plan, weight_shapes
from .rig import Check, Rig
from .seeded import flux_decoder, seeded, wan_decoder
from .stopwatch import KernelTimes, on_paper, warm_runs


class Decoder(NamedTuple):
    """Each pair is the full size, and the small one."""

    network: str
    draw: Callable[[int], dict[str, Tensor]]
    widths: tuple[int, int]
    latents: tuple[tuple[int, ...], tuple[int, ...]]
    """`[T, H, W]`"""
    precisions: tuple[str, ...]


DECODERS = {
    "decode": Decoder("KL decode", flux_decoder, (128, 32), ((1, 64, 64), (1, 8, 8)), ("fp32", MIXED, "bf16", "fp16")),
    "video decode": Decoder("WAN 2.1 decode", wan_decoder, (96, 8), ((2, 32, 32), (2, 2, 2)), ("fp32", MIXED, "bf16")),
}
DECODE_SIZES = "The decodes have seeded weights: Flux's VAE at 512x512, and WAN 2.1's at 256x256x5."
PLAIN, BANDWIDTH, UNFOLDED = "plain bf16", "bandwidth", "rate of an unfolded convolution"


def checks() -> Iterator[Check]:
    """Each returns "tflops", "gb_per_second", or a decode's "seconds", "paper seconds" and "error"."""
    for precision in DTYPES:
        yield Check(f"rate {precision}", partial(_rate, precision, None), optional=True)
        yield from (Check(f"rate {precision} {name}", partial(_rate, precision, name), True) for name in LIBRARIES)
    yield Check(UNFOLDED, _unfolded, optional=True)
    yield Check(BANDWIDTH, _bandwidth)
    for name, decoder in DECODERS.items():
        yield Check(f"{name} {PLAIN}", partial(_plain_decode, decoder), optional=True)
        yield from (Check(f"{name} {way}", partial(_decode, decoder, way)) for way in decoder.precisions)


def _rate(precision: str, library: str | None, rig: Rig) -> dict[str, Any]:
    if library and not (torch.version.hip and rig.device.type == "cuda"):
        raise SkippedError("it needs ROCm")
    if library and not is_in_use(library) and (objection := no_switch(library, rig.device, lambda: None)):
        raise SkippedError(objection)
    size = 4096 if rig.full else 256
    matrix = seeded("matrix", size, size).to(rig.device, DTYPES[precision])
    with preferring(library) if library else nullcontext():
        _, seconds = warm_runs(rig, lambda: matrix @ matrix.T)
    return {"tflops": 2 * size**3 / min(seconds) / 1e12, "size": size}


def _unfolded(rig: Rig) -> dict[str, Any]:
    """The product that torch makes of a layer with 512 channels at 128x128."""
    channels, pixels = (512, 128**2) if rig.full else (8, 64)
    filters, columns = seeded("filters", 1, channels, 9 * channels), seeded("columns", 1, 9 * channels, pixels)
    work = partial(torch.bmm, *(matrix.to(rig.device, torch.bfloat16) for matrix in (filters, columns)))
    return {"tflops": 2 * filters.numel() * pixels / min(warm_runs(rig, work)[1]) / 1e12}


def _bandwidth(rig: Rig) -> dict[str, Any]:
    source, target = torch.ones(2, (128 if rig.full else 16) << 20, device=rig.device)
    return {"gb_per_second": 2 * source.nbytes / min(warm_runs(rig, lambda: target.copy_(source))[1]) / 1e9}


@lru_cache(1)
def _reference(decoder: Decoder, device: torch.device, full: bool) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """A latent, the weights, and the pixels that plain torch makes in fp32."""
    weights = {name: weight.to(device) for name, weight in decoder.draw(decoder.widths[not full]).items()}
    latent = seeded("latent", 1, *decoder.latents[not full], 16)
    return latent, weights, _plainly(decoder, weights, latent)


def _plainly(decoder: Decoder, weights: dict[str, Tensor], latent: Tensor) -> Tensor:
    return _pixels(run_plainly(decoder.network, weights, latent.to(next(iter(weights.values())))).float().cpu())


def _pixels(frames: Tensor) -> Tensor:
    return ((frames + 1) / 2).clamp(0, 1)


def _measured(rig: Rig, decode: Callable[[], Tensor], expected: Tensor, precision: str | None) -> dict[str, Any]:
    result, seconds = warm_runs(rig, decode)
    error = error_of(result, expected)
    if breach := precision and result_bound([precision]).breach(error):
        raise WrongError(f"it has {breach}")
    kernels: KernelTimes = {}
    return {
        "seconds": median(seconds),
        "spread": spread(seconds),
        "paper seconds": on_paper(rig, decode, kernels) if rig.full else None,
        "error": error.largest,
        "kernels": kernels,
    }


def _plain_decode(decoder: Decoder, rig: Rig) -> dict[str, Any]:
    latent, stored, expected = _reference(decoder, rig.device, rig.full)
    weights = {name: weight.bfloat16() for name, weight in stored.items()}
    return _measured(rig, partial(_plainly, decoder, weights, latent), expected, None)


def _decode(decoder: Decoder, precision: str, rig: Rig) -> dict[str, Any]:
    latent, stored, expected = _reference(decoder, rig.device, rig.full)
    dtype, mixed = DTYPES.get(precision, torch.float32), precision == MIXED
    weights = {name: weight.to(dtype) for name, weight in stored.items()}
    job = Job(
        decoder.network, weight_shapes(weights), tuple(latent.shape), dtype, torch.float32, rig.device.type, mixed
    )
    plan, store, kernels = make_plan(job, policy_for(rig.hardware)), store_for(rig.hardware), rig.kernels(precision)
    algorithms: dict[str, int] = {}

    def decode() -> Tensor:
        outcome = run_plan(plan, weights, latent, rig.device, store=store, kernels=kernels, finish=_pixels)
        algorithms.update(outcome.algorithms)
        return outcome.output

    return {**_measured(rig, decode, expected, precision), "algorithms": algorithms}
