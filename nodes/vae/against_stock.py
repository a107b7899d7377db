"""The engine against stock's own decode, timed once on a corner of a real latent. Newer hosts have fast kernels too."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...rocm_ninodes.errors import KernelError, is_out_of_memory
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.tuning.candidates import Candidate
from ...rocm_ninodes.tuning.tuner import Race
from ...rocm_ninodes.vae.networks import family_of
from ...rocm_ninodes.vae.plan import Job
from ..host.vae_weights import stocks_dtype
from ..host.version import host_identity
from ..run.operations import tuner_for
from ..run.running import Run
from .clips import from_clip
from .stock import in_dtype

SAMPLE_EDGES = {"picture": 512, "clip": 256}
"""In pixels. A clip's sample has two latent frames."""
LEAST_SAMPLES = {"picture": 2, "clip": 5, "on a CPU": 40}
"""A race decodes four samples. A smaller job cannot pay for that."""
_RUNS = 1000
"""So that what only a first run pays, such as the engine's own races, does not count."""
_ENGINE, _STOCK = "engine", "stock"


class Timing(NamedTuple):
    """The seconds that the whole decode would take each way, stock's in its own dtype."""

    engine: float
    stock: float
    stock_wins: bool
    """Whether by more than the noise."""


def benchmark_against_stock(
    run: Run, vae: Any, job: Job, clip: Tensor, engine: Callable[[Tensor], Tensor], kernels: str
) -> Timing | None:
    """None if the job is too small to race, or stock's decode would not fit.

    `engine` decodes a clip, and `kernels` names those that it uses. It may leave the VAE loaded in stock's dtype.
    """
    scales = family_of(job.network).scales(dict(job.weights))
    kind = "clip" if scales.frames and clip.shape[1] > 1 else "picture"
    edge = SAMPLE_EDGES[kind] // scales.pixels
    sample, dtype = clip[:1, :2, :edge, :edge], stocks_dtype(vae)
    samples = clip.numel() / sample.numel()
    if (
        (run.device.type == "cpu" and dtype == torch.float32)
        or samples < LEAST_SAMPLES["on a CPU" if run.device.type == "cpu" else kind]
        or sample.shape[2:4] != (edge, edge)
    ):
        return None
    if vae.memory_used_decode(from_clip(vae, clip).shape, dtype) > run.policy.budget:
        return None

    def prepare(decode: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Each has been checked by other means, and they round differently, so no result is compared."""
        return lambda: decode().new_ones(1, device="cpu", dtype=torch.float32)

    def by_stock() -> Tensor:
        with in_dtype(run, vae, dtype):
            pixels: Tensor = vae.decode(from_clip(vae, sample))
        return pixels

    field = [
        Candidate(_ENGINE, lambda: engine(sample), _ENGINE),
        Candidate(_STOCK, by_stock, _ENGINE),
    ]
    layers = hashlib.sha256(repr(job.weights).encode()).hexdigest()[:8]
    key = (
        f"{job.network} {layers} in {job.precision} with {kernels}, against {host_identity()} in "
        f"{dtype_name(dtype)} from {dtype_name(vae.vae_dtype)}, on {'x'.join(map(str, sample.shape[1:4]))}"
    )
    try:
        choice = tuner_for(run, Counter()).decide(key, field, [], Race(key, prepare, samples, _RUNS, brief=True))
    except RuntimeError as error:
        if isinstance(error, KernelError) or is_out_of_memory(error):
            return None  # the real run meets these too, and knows what to do
        raise
    return (
        Timing(choice.seconds[_ENGINE], choice.seconds[_STOCK], bool(choice.label))
        if len(choice.seconds) == 2
        else None
    )
