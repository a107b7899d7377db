"""Running the engine on a host VAE. Clips are `[B, T, H, W, C]`, with T = 1 for images."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.errors import BudgetError, NinodesError, UnsupportedError
from ...rocm_ninodes.kernels.launch import kernels_for
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.outcome import BLENDED
from ...rocm_ninodes.policy import MEMORY_SHARE, Policy
from ...rocm_ninodes.store import store_for
from ...rocm_ninodes.vae.engine import Outcome, run_plan
from ...rocm_ninodes.vae.networks import family_of
from ...rocm_ninodes.vae.plan import Job, Plan, best_plan, cancellable, make_plan
from ...rocm_ninodes.vae.tiles import blend, tile_plan
from .. import host, memory
from ..run import Run
from .clips import from_clip, to_clip
from .stock import REFUSAL, SHORT_OF_MEMORY
from .verification import verify
from .weights import BorrowedWeights

SMALL_EDGE = 256
"""On less than this squared, preparing weights and racing cost a picture more than the engine saves."""
_NOTHING = torch.empty(0)
_MIXED_SHARE = 0.25
"""With less of the work on fp16 operands, what `mixed` saves is lost in the noise."""


class TooSmallError(UnsupportedError):
    """Stock's code gives the same result sooner."""


def run_exact(
    run: Run, vae: Any, network: str, clip: Tensor, dtype: torch.dtype, tile_size: int, mixed: bool
) -> Tensor:
    """The clip through a network, with the host's pixel scaling. May raise UnsupportedError.

    What fits runs, in this order: the fastest exact plan, a leaner one, blended tiles. Then it is refused.
    """
    weights, decoding = BorrowedWeights(vae, network, dtype), network.endswith("decode")
    output_dtype = vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32
    job = Job(network, weights.shapes, tuple(clip.shape), dtype, output_dtype, vae.device.type, mixed)
    scales, (batch, frames, height, width, _) = family_of(network).scales(weights), clip.shape
    pixels = height * width * (scales.pixels**2 if decoding else 1)
    if not (scales.frames or mixed or tile_size) and pixels < _small_pixels():
        raise TooSmallError("a picture this small is done sooner that way, and is the same")
    if decoding:  # planning a long clip takes seconds, so the output is checked first
        _make_room(run, vae, batch * (1 + (frames - 1) * scales.frames) * pixels * 3 * output_dtype.itemsize)

    def scaled(frames: Tensor) -> Tensor:
        return to_clip((vae.process_output if decoding else vae.process_input)(from_clip(vae, frames[None])))[0]

    def computation(tile: int) -> tuple[dict[str, Any], BorrowedWeights] | None:
        ramp = torch.linspace(-2, 2, 9).view(1, 3, 3, 1)
        if not torch.equal(scaled(ramp.clone()), ((ramp + 1) / 2).clamp(0, 1) if decoding else ramp * 2 - 1):
            return None  # a replay knows only the usual scaling
        fields = {"network": network, "clip": clip, "dtype": dtype, "mixed": mixed, "tile": tile}
        return fields, BorrowedWeights(vae, network, torch.float32)

    def compute(plan: Plan, x: Tensor, before: float = 0, share: float = 1) -> Tensor:
        outcome = run_plan(
            plan,
            weights,
            x,
            vae.device,
            output_device=vae.output_device,
            store=store_for(run.hardware),
            kernels=kernels_for(run.hardware, vae.device, dtype, check, mixed),
            prepare=None if decoding else scaled,
            finish=scaled if decoding else None,
            on_progress=lambda done: report(before + share * done),
        )
        outcomes[:] = [replace(outcome, output=_NOTHING)]
        return outcome.output

    def attempt(policy: Policy) -> Tensor:
        try:
            plan = run.plan = make_plan(job, policy, tile_size)
        except BudgetError as error:
            return in_tiles(policy, str(error))
        run.computation = partial(computation, plan.tiling.tile)
        output = compute(plan, clip)
        _report(
            run, job, output, [f"tile {plan.tiling.tile}", *["slowly, to save memory"] * plan.tiling.lean], outcomes[0]
        )
        return output

    def in_tiles(policy: Policy, reason: str) -> Tensor:
        try:
            tile, plan = tile_plan(job, policy, best, scales.pixels)
        except BudgetError as error:
            raise NinodesError(f"This does not fit the memory budget: {reason}, and {error}. {REFUSAL}") from None
        run.plan, run.computation, run.outcome.route, run.outcome.reason = plan, None, BLENDED, reason
        output = torch.empty(best.output_shape, dtype=output_dtype, device=vae.output_device)
        blend(output, clip, plan, partial(compute, plan))
        _report(run, job, output, [f"blended tiles of {tile}"], outcomes[0])
        run.warn(
            f"{reason}, so it uses blended tiles of {tile} pixels. Colours may shift between them.", SHORT_OF_MEMORY
        )
        return output

    outcomes: list[Outcome] = []
    check, report = management.throw_exception_if_processing_interrupted, host.progress_reporter()
    with host.on_device(vae.device), cancellable(check):
        # Ask for the room of the best plan, so that ComfyUI evicts other models before we settle for less.
        best = best_plan(job, run.policy, tile_size)
        wanted = (best.scratch_bytes + (best.output_bytes if run.policy.shared else 0)) / MEMORY_SHARE
        memory.load_vae(run, vae, wanted)
        verify(run, vae, network)
        policy = run.policy
        while True:
            try:
                return attempt(policy)
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, NinodesError) or not host.is_out_of_memory(error):
                    raise
            # Outside the handler, so that the failed attempt's tensors are gone. The device had less than it said.
            assert isinstance(run.plan, Plan)
            policy = replace(policy, budget=run.plan.scratch_bytes // 2 + best.output_bytes * policy.shared)
            run.warn(f"the device ran out of memory, so it tries again within {size_text(policy.budget)}.")
            management.soft_empty_cache()


def _small_pixels() -> int:
    """ROCM_NINODES_SMALL_PICTURE is the edge below which a square picture goes to stock's code."""
    text = os.environ.get("ROCM_NINODES_SMALL_PICTURE", "").strip() or str(SMALL_EDGE)
    if not text.isdecimal():
        raise NinodesError(f"ROCM_NINODES_SMALL_PICTURE is {text!r}. Set it to a number of pixels, or unset it.")
    return int(text) ** 2


def _make_room(run: Run, vae: Any, output_bytes: int) -> None:
    """Raise if a result cannot fit, even once other models have left."""
    if output_bytes > run.policy.output_budget:
        memory.make_room(run, vae, output_bytes / MEMORY_SHARE, on_host=True)
        run.policy.room(output_bytes)


def _report(run: Run, job: Job, output: Tensor, details: list[str], outcome: Outcome) -> None:
    batch, frames, height, width, _ = output.shape
    told = run.outcome
    told.work = (
        f"{'' if job.mixed or told.route == BLENDED else 'exact '}{job.network} to {batch * frames} x {width}x{height}"
    )
    told.precision, told.details, told.choices = job.precision, details, dict(outcome.algorithms)
    told.candidates = {layer: dict(reasons) for layer, reasons in outcome.aside.items()}
    if job.mixed and outcome.coarse_share < _MIXED_SHARE:
        why = "fp32 won most races, or the picture is too small to gain"
        if job.device_kind == "cpu":
            why = "it gains only on a GPU's 16-bit matrix units"
        run.warn(
            f"precision mixed is not faster than fp32 here, because {why}. Use fp32 for the exact picture.",
            "Set precision to fp32.",
        )
