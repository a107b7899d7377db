"""Running the engine on a host VAE. Clips are `[B, T, H, W, C]`, with T = 1 for images."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.device.retries import Retry, with_retries
from ...rocm_ninodes.errors import BudgetError, NinodesError, UnsupportedError, is_out_of_memory
from ...rocm_ninodes.kernels.launch import Kernels, kernels_for
from ...rocm_ninodes.kernels.ops import VAE_OPERATIONS
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.policy import MEMORY_SHARE, Policy, dtype_name
from ...rocm_ninodes.records.outcome import BLENDED, set_precision
from ...rocm_ninodes.store import store_for
from ...rocm_ninodes.vae.engine import Outcome, run_plan
from ...rocm_ninodes.vae.networks import family_of
from ...rocm_ninodes.vae.plan import Job, Plan, best_plan, cancellable, make_plan
from ...rocm_ninodes.vae.tiles import blend, tile_plan
from ..host.execution import progress_reporter
from ..host.memory import end_attempt, on_device
from ..host.vae_weights import BorrowedWeights, stocks_dtype
from ..run import room
from ..run.running import Run
from .against_stock import benchmark_against_stock
from .clips import from_clip, to_clip
from .stock import REFUSAL, SHORT_OF_MEMORY
from .verification import verify

SMALL_EDGE = 256
"""On less than this squared, preparing weights and racing cost a picture more than the engine saves."""
_MIXED_SHARE = 0.25
"""With less of the work on fp16 operands, what `mixed` saves is lost in the noise."""


class SlowerError(UnsupportedError):
    """Stock's code gives the same result sooner."""


class EngineRun:
    """One clip through one network, with the host's pixel scaling."""

    def __init__(
        self, run: Run, vae: Any, network: str, clip: Tensor, dtype: torch.dtype, tile_size: int, mixed: bool
    ) -> None:
        self._run, self._vae, self._clip, self._tile_size = run, vae, clip, tile_size
        self._weights, self._decodes = BorrowedWeights(vae, network, dtype), network.endswith("decode")
        output_dtype = vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32
        self._job = Job(network, self._weights.shapes, tuple(clip.shape), dtype, output_dtype, vae.device.type, mixed)
        self._scales = family_of(network).scales(self._weights)
        self._show_progress = progress_reporter()
        self._coarse_share = 0.0

    def result(self) -> Tensor:
        """May raise UnsupportedError.

        What fits runs, in this order: the fastest exact plan, a leaner one, blended tiles. Then it is refused.
        """
        run, job = self._run, self._job
        self._check_size()
        with on_device(self._vae.device), cancellable(management.throw_exception_if_processing_interrupted):
            # Ask for the room of the best plan, so that ComfyUI evicts other models before we settle for less.
            best = best_plan(job, run.policy, self._tile_size)
            beside = best.output_bytes if run.policy.shared else 0
            load = partial(room.load_vae, run, self._vae, (best.scratch_bytes + beside) / MEMORY_SHARE)
            load()
            verify(run, self._vae, job.network)
            if self._decodes and not (job.mixed or self._tile_size):
                self._race_stock(load)

            def halved(policy: Policy, _: str) -> Policy:
                """The device had less than it said."""
                assert isinstance(run.plan, Plan)
                policy = replace(policy, budget=run.plan.scratch_bytes // 2 + beside)
                run.warn(f"the device ran out of memory, so it tries again within {size_text(policy.budget)}.")
                end_attempt()
                return policy

            attempt = partial(self._within, best=best)
            return with_retries(attempt, run.policy, [Retry(is_out_of_memory, halved, repeats=True)])

    def _check_size(self) -> None:
        """Planning a long clip takes seconds, so a picture that is too small or too large is found first."""
        run, job, scales = self._run, self._job, self._scales
        batch, frames, height, width, _ = job.shape
        pixels = height * width * (scales.pixels**2 if self._decodes else 1)
        if not (scales.frames or job.mixed or self._tile_size) and pixels < _small_pixels():
            raise SlowerError("a picture this small is done sooner that way, and is the same")
        output_bytes = (
            batch * (1 + (frames - 1) * scales.frames) * pixels * self._vae.output_channels * job.output_dtype.itemsize
        )
        if self._decodes and output_bytes > run.policy.output_budget:
            room.make_room(run, self._vae.patcher, output_bytes / MEMORY_SHARE, on_host=True)
            run.policy.room(output_bytes)

    def _race_stock(self, load: Callable[[], None]) -> None:
        """In stock's own dtype the faster of the two runs. In a finer one, the user learns what that costs."""
        run, job, kernels, raced = self._run, self._job, self._kernels(), []
        if kernels and kernels.forced:
            return

        def engine(clip: Tensor) -> Tensor:
            raced.append(True)
            load()
            plan = best_plan(replace(job, shape=tuple(clip.shape)), run.policy)
            return self._outcome(plan, clip, lambda done: management.throw_exception_if_processing_interrupted()).output

        named = f"kernels {kernels.identity(VAE_OPERATIONS)}" if kernels else "no kernels"
        timing, dtype = benchmark_against_stock(run, self._vae, job, self._clip, engine, named), stocks_dtype(self._vae)
        if timing and timing.stock_wins:
            lead = timing.engine / timing.stock
            if dtype == job.dtype:
                raise SlowerError(f"it is {lead:.2g}x as fast as our engine on this device")
            purpose = f" for stock's speed and rounding. In {job.precision} it takes about {lead:.2g}x as long here"
            run.outcome.advice.append(set_precision(dtype_name(dtype), purpose))
        if raced:
            load()

    def _within(self, policy: Policy, best: Plan) -> Tensor:
        try:
            plan = self._run.plan = make_plan(self._job, policy, self._tile_size)
        except BudgetError as error:
            return self._in_tiles(policy, best, str(error))
        self._run.computation = partial(self._for_replay, plan.tiling.tile)
        output = self._compute(plan, self._clip)
        self._report(output, f"tile {plan.tiling.tile}")
        if plan.tiling.lean:
            self._run.outcome.details.append("slowly, to save memory")
        return output

    def _in_tiles(self, policy: Policy, best: Plan, reason: str) -> Tensor:
        run = self._run
        try:
            tile, plan = tile_plan(self._job, policy, best, self._scales.pixels)
        except BudgetError as error:
            raise NinodesError(f"This does not fit the memory budget: {reason}, and {error}. {REFUSAL}") from None
        run.plan, run.computation, run.outcome.route, run.outcome.reason = plan, None, BLENDED, reason
        output = torch.empty(best.output_shape, dtype=self._job.output_dtype, device=self._vae.output_device)
        blend(output, self._clip, plan, partial(self._compute, plan))
        self._report(output, f"blended tiles of {tile}")
        run.warn(
            f"{reason}, so it uses blended tiles of {tile} pixels. Colours may shift between them.", SHORT_OF_MEMORY
        )
        return output

    def _compute(self, plan: Plan, x: Tensor, before: float = 0, share: float = 1) -> Tensor:
        """`before` and `share` place this part within the whole, for the progress bar."""
        outcome = self._outcome(plan, x, lambda done: self._show_progress(before + share * done))
        self._run.outcome.choices, self._coarse_share = dict(outcome.algorithms), outcome.coarse_share
        self._run.outcome.candidates = {layer: dict(reasons) for layer, reasons in outcome.aside.items()}
        return outcome.output

    def _outcome(self, plan: Plan, x: Tensor, on_progress: Callable[[float], None]) -> Outcome:
        return run_plan(
            plan,
            self._weights,
            x,
            self._vae.device,
            output_device=self._vae.output_device,
            store=store_for(self._run.hardware),
            kernels=self._kernels(),
            prepare=None if self._decodes else self._scaled,
            finish=self._scaled if self._decodes else None,
            on_progress=on_progress,
        )

    def _kernels(self) -> Kernels | None:
        checkpoint = management.throw_exception_if_processing_interrupted
        return kernels_for(self._run.hardware, self._vae.device, self._job.dtype, checkpoint, self._job.mixed)

    def _scaled(self, frames: Tensor) -> Tensor:
        process = self._vae.process_output if self._decodes else self._vae.process_input
        return to_clip(process(from_clip(self._vae, frames[None])))[0]

    def _for_replay(self, tile: int) -> tuple[dict[str, Any], BorrowedWeights] | None:
        job, ramp = self._job, torch.linspace(-2, 2, 9).view(1, 3, 3, 1)
        if not torch.equal(self._scaled(ramp.clone()), ((ramp + 1) / 2).clamp(0, 1) if self._decodes else ramp * 2 - 1):
            return None  # a replay knows only the usual scaling
        fields = {"network": job.network, "clip": self._clip, "dtype": job.dtype, "mixed": job.mixed, "tile": tile}
        return fields, BorrowedWeights(self._vae, job.network, torch.float32)

    def _report(self, output: Tensor, detail: str) -> None:
        job, outcome, (batch, frames, height, width, _) = self._job, self._run.outcome, output.shape
        outcome.work = f"{job.network} to {batch * frames} x {width}x{height}"
        outcome.precision, outcome.details = job.precision, [detail]
        if job.mixed and self._coarse_share < _MIXED_SHARE:
            why = "fp32 won most races, or the picture is too small to gain"
            if job.device_kind == "cpu":
                why = "it gains only on a GPU's 16-bit matrix units"
            self._run.warn(
                f"precision mixed is not faster than fp32 here, because {why}. Use fp32 for the exact picture.",
                set_precision("fp32"),
            )


def _small_pixels() -> int:
    """ROCM_NINODES_SMALL_PICTURE is the edge below which a square picture goes to stock's code."""
    text = os.environ.get("ROCM_NINODES_SMALL_PICTURE", "").strip() or str(SMALL_EDGE)
    if not text.isdecimal():
        raise NinodesError(f"ROCM_NINODES_SMALL_PICTURE is {text!r}. Set it to a number of pixels, or unset it.")
    return int(text) ** 2
