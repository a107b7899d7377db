"""The engine against stock's own decode, timed once on a corner of a real latent. Newer hosts have fast kernels too."""

import hashlib
from collections.abc import Callable
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.errors import KernelError
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.store import store_for
from ...rocm_ninodes.tuning.race import clear_winner, times_for
from ...rocm_ninodes.vae.networks import family_of
from ...rocm_ninodes.vae.plan import Job
from ..recording import host_identity
from ..run import Run
from .clips import from_clip
from .stock import in_dtype
from .weights import stocks_dtype

SAMPLE_EDGES = {"picture": 512, "clip": 256}
"""In pixels. A clip's sample has two latent frames."""
_LEAST_SAMPLES = 2
"""A smaller job is not worth a race."""
_ENGINE, _STOCK = "engine", "stock"


def stocks_lead(
    run: Run, vae: Any, job: Job, clip: Tensor, engine: Callable[[Tensor], Tensor], kernels: str
) -> float | None:
    """How many times as fast stock's whole decode is in its own dtype, if it is clearly the faster and fits.

    `engine` decodes a clip, and `kernels` names those that it uses. It may leave another clone of the VAE loaded.
    """
    scales = family_of(job.network).scales(dict(job.weights))
    edge = SAMPLE_EDGES["clip" if scales.frames and clip.shape[1] > 1 else "picture"] // scales.pixels
    sample, dtype = clip[:1, :2, :edge, :edge], stocks_dtype(vae)
    samples = clip.numel() / sample.numel()
    if (
        (run.device.type == "cpu" and dtype == torch.float32)
        or samples < _LEAST_SAMPLES
        or sample.shape[2:4] != (edge, edge)
    ):
        return None
    if vae.memory_used_decode(from_clip(vae, clip).shape, dtype) > run.policy.budget:
        return None

    def entrant(decode: Callable[[], Tensor]) -> Callable[[], Callable[[], Tensor]]:
        """Each has been checked by other means, and they round differently, so no result is compared."""
        return lambda: lambda: decode().new_ones(1, device="cpu", dtype=torch.float32)

    entrants = {
        _ENGINE: entrant(lambda: engine(sample)),
        _STOCK: entrant(lambda: in_dtype(run, vae, dtype).decode(from_clip(vae, sample))),
    }
    layers = hashlib.sha256(repr(job.weights).encode()).hexdigest()[:8]
    key = (
        f"{job.network} {layers} in {job.precision} with {kernels}, against {host_identity()} in "
        f"{dtype_name(dtype)} from {dtype_name(vae.vae_dtype)}, on {'x'.join(map(str, sample.shape[1:4]))}"
    )
    checkpoint = management.throw_exception_if_processing_interrupted
    try:
        times = times_for(store_for(run.hardware), key, entrants, samples, run.device, checkpoint, (), False)
    except (torch.cuda.OutOfMemoryError, KernelError):  # the real run meets these too, and knows what to do
        return None
    if not times or clear_winner(key, list(entrants), _warm(times), samples)[0] == _ENGINE:
        return None
    return float(times[_ENGINE][1] / times[_STOCK][1])


def _warm(times: dict[str, Any]) -> dict[str, Any]:
    """Without what only a first run pays, such as the engine's own races."""
    return {name: [0.0, pair[1]] if isinstance(pair, list) else pair for name, pair in times.items()}
