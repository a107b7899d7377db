"""Running a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..device.flags import strict_math
from ..device.retries import Retry, is_kernel_failure, with_retries
from ..errors import NonFiniteError
from ..kernels.launch import Kernels
from ..latents import is_finite
from ..store import Store
from .delivery import downloaded, uploaded
from .networks import NETWORKS
from .plan import Job, Plan
from .workspace import Workspace


@dataclass(frozen=True)
class Outcome:
    """A run's result, and how it was made."""

    output: Tensor
    """`[B, T, H, W, K]`"""
    algorithms: Mapping[str, int]
    """How many convolutions each algorithm ran."""
    names_read: frozenset[str]
    products: Mapping[str, int] = field(default_factory=dict)
    """How often each candidate for a matrix product was chosen."""
    aside: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By the kind and shape of a layer: why each other candidate did not run it."""
    coarse_share: float = 0.0
    """Of the work, what the matrix units did with fp16 operands. Only that makes `mixed` faster than fp32."""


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
    product: str | None = None,
) -> Outcome:
    """`[B, T, H, W, C] -> [B, T', H', W', K]`, one batch item at a time, into an output allocated once.

    `prepare` maps frames of the input and `finish` frames of the output. `on_progress` gets the share of the work
    that is done, many times a second, and may raise to cancel. Raises NonFiniteError on a NaN or an infinity.
    `algorithm` and `product` name candidates to use in place of the races' winners. If a kernel fails to launch, the
    run starts again without that one.
    """
    job = plan.job
    output = torch.empty(plan.output_shape, dtype=job.output_dtype, device=output_device)

    def attempt(_: None) -> Outcome:
        ws = Workspace(
            device,
            job.dtype,
            plan.tiling,
            weights,
            prepare,
            store=store,
            kernels=kernels,
            mixed=job.mixed,
            algorithm=algorithm,
            product=product,
            whole_work=plan.work,
            on_work=lambda done: on_progress(min(1.0, done / plan.work)),
        )
        try:
            with strict_math(), torch.autocast(device.type, enabled=False):
                _fill(output, ws, job, uploaded(x, device), finish)
        finally:
            ws.buffers.release()
        counts = dict(ws.tally.algorithms), frozenset(ws.names_read), dict(ws.tally.products)
        return Outcome(output, *counts, ws.tuner.aside, ws.tally.coarse_work / plan.work)

    return with_retries(attempt, None, [Retry(is_kernel_failure, repeats=True)])


def _fill(output: Tensor, ws: Workspace, job: Job, x: Tensor, finish: Callable[[Tensor], Tensor] | None) -> None:
    frames, done = output.flatten(0, 1), 0
    chunks = (chunk for item in x for chunk in NETWORKS[job.network].run(ws, item))
    for chunk in downloaded(chunks, len(frames), output.device):
        if not is_finite(chunk):  # before `finish`, whose clamp would hide an infinity
            index = next(index for index, frame in enumerate(chunk, done) if not is_finite(frame)) // output.shape[1]
            raise NonFiniteError(
                f"The {job.network} of batch item {index} gave NaN or infinity in {job.precision}. "
                "The VAE file may be damaged or the input far out of range: try another VAE file."
            )
        target = frames[done : done + len(chunk)].copy_(chunk)
        if finish is not None:
            for frame in target.split(1):  # to the host, several frames of a picture would be a clip
                frame.copy_(finish(frame))
        done += len(chunk)
