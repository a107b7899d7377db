"""Running a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import NonFiniteError
from ..flags import strict_math
from ..kernels.launch import Kernels
from ..latents import is_finite
from ..policy import dtype_name
from ..store import Store
from .networks import NETWORKS
from .plan import Plan
from .workspace import Workspace


@dataclass(frozen=True)
class Outcome:
    """A run's result, and how it was made."""

    output: Tensor
    """`[B, T, H, W, K]`"""
    algorithms: Mapping[str, int]
    """How many convolutions each algorithm ran."""
    names_read: frozenset[str]


@torch.no_grad()
def run_plan(
    plan: Plan,
    weights: Mapping[str, Tensor],
    x: Tensor,
    device: torch.device,
    *,
    output_device: torch.device | None = None,
    store: Store | None = None,
    algorithm: str | None = None,
    kernels: Kernels | None = None,
    prepare: Callable[[Tensor], Tensor] | None = None,
    finish: Callable[[Tensor], Tensor] | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Outcome:
    """`[B, T, H, W, C] -> [B, T', H', W', K]`, one batch item at a time, into an output allocated once.

    `prepare` maps frames of the input and `finish` frames of the output. `on_progress` gets the share of the work
    that is done, many times a second, and may raise to cancel. Raises NonFiniteError on a NaN or an infinity.
    """
    job = plan.job
    ws = Workspace(weights, device, job.dtype, plan.tiling, store, algorithm, kernels, prepare=prepare)
    ws.on_work = lambda done: on_progress(min(1.0, done / plan.work))
    output = torch.empty(plan.output_shape, dtype=job.output_dtype, device=output_device)
    try:
        with strict_math(), torch.autocast(device.type, enabled=False):
            for index, (item, result) in enumerate(zip(x, output, strict=True)):
                done = 0
                for chunk in NETWORKS[job.network].run(ws, item):
                    if not is_finite(chunk):  # before `finish`, whose clamp would hide an infinity
                        raise NonFiniteError(
                            f"The {job.network} of batch item {index} gave NaN or infinity in {dtype_name(job.dtype)}. "
                            "The VAE file may be damaged or the input far out of range: try another VAE file."
                        )
                    frames = result[done : done + len(chunk)].copy_(chunk)
                    if finish is not None:
                        frames.copy_(finish(frames))
                    done += len(chunk)
    finally:
        ws.release()
    return Outcome(output, dict(ws.algorithms), frozenset(ws.names_read))
