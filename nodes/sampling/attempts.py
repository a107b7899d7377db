"""The attempts at one sampling run: as asked, in fp32 after a black picture, and leaner after running out of memory."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.device.flags import strict_math
from ...rocm_ninodes.device.retries import Retry, is_non_finite, with_retries
from ...rocm_ninodes.errors import RAW_ERRORS, NinodesError, NonFiniteError, is_out_of_memory
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.records.outcome import Advice, Steps, set_precision
from ...rocm_ninodes.sampling.watch import StepWatch
from ..host.memory import end_attempt
from ..host.patchers import compute_dtype, computing_in, holding
from ..host.sampling import clean_up, estimated_memory
from ..host.survey import survey
from ..kept.serving import make_way
from ..resume.restoring import Restoring
from ..run.fallback import optional
from ..run.running import Run
from .causes import Inputs, cause_of, certain_fault, likely_fault
from .feature import attached, models_of
from .forecasting import ForecastCheck
from .pacing import Pacing
from .savings import OwnInput, savings
from .skips import watching_skips

KEY = "rocm_ninodes"
Sample = Callable[[Any], Tensor]
"""ComfyUI's own sampling, given the callback for each step."""


class Precision(NamedTuple):
    """A precision that a user has set for a model. It is attached to the patcher, and so reaches its clones."""

    asked: str = "auto"
    stocks: str = ""
    """What the model would have computed in without it."""


class Way(NamedTuple):
    """How one attempt samples."""

    dtype: torch.dtype
    unbatched: bool = False


def sample_guarded(run: Run, given: Inputs, sampler: Any, sample: Sample, callback: Any, latent: Tensor) -> Tensor:
    """Sample with the savings and the guards or, if those cannot be set up, as stock does."""
    attempts = None
    with optional(run, "the savings and guards are off"):
        attempts = _Attempts(run, given, sampler, sample, callback, latent)
    if attempts is None:
        run.leave_to_stock("sampled as stock does", run.outcome.aside.pop().cause)
        return sample(callback)
    return attempts.result()


class _Attempts:
    """What the attempts at one run share."""

    def __init__(self, run: Run, given: Inputs, sampler: Any, sample: Sample, callback: Any, latent: Tensor) -> None:
        self._run = run
        self._given = given
        self._sample = sample
        self._callback = callback
        self._latent = latent
        self._guider = given.guider
        self._survey = survey(given.guider, sampler)
        self._precision: Precision = given.guider.model_patcher.attachments.get(KEY, Precision())
        self._way = Way(compute_dtype(given.guider.model_patcher))
        self._savings = savings(run, given.guider, self._survey, latent.shape)
        self._watch = StepWatch()
        self._restoring = Restoring(run, given.guider, self._survey, given.sigmas)
        self._cpu_noise = torch.get_rng_state()
        self._device_noise = torch.cuda.get_rng_state(run.device) if run.device.type == "cuda" else None

    def result(self) -> Tensor:
        """The latent, or else an error that names the cause where that can be found."""
        retries = [
            Retry(self._is_too_coarse, self._in_fp32),
            Retry(lambda error: is_out_of_memory(error) and self._free_kept_weights(), self._afresh, repeats=True),
            Retry(is_out_of_memory, self._unbatched),
        ]
        try:
            # A patch that keeps state may have kept something of the failed attempt.
            return with_retries(self._attempt, self._way, [] if self._survey.stateful else retries)
        except NonFiniteError as error:
            advice = _non_finite_advice(self._given, self._way.dtype, self._precision.asked, self._survey.stateful)
            where = f"Sampling gave NaN or infinity at {error} in {dtype_name(self._way.dtype)}"
            raise NonFiniteError(f"{where}, which would decode to a black picture. {advice}") from None
        except NinodesError:
            raise
        except RAW_ERRORS as error:
            if is_out_of_memory(error):
                raise NinodesError(self._memory_advice()) from error
            again = None if self._watch.steps or self._survey.opaque else self._first_step_again
            if cause := cause_of(error, self._given, again):
                raise NinodesError(cause) from error
            raise

    def _attempt(self, way: Way) -> Tensor:
        run, guider, found = self._run, self._guider, self._survey
        self._way = way
        self._watch = StepWatch()
        self._copy_conditions()
        steps = len(self._given.sigmas) - 1
        check = ForecastCheck(run, guider, found)
        steps_done = partial(getattr, self._watch, "steps")
        pacing = Pacing(run, guider, found, steps_done)
        self._restoring.begin(way, steps_done)
        changes_dtype = way.dtype != compute_dtype(guider.model_patcher)
        with ExitStack() as undo:
            for model in models_of(guider).values():
                undo.enter_context(holding(model, computing_in(model, way.dtype) if changes_dtype else {}))
                # ComfyUI batches as many conditions as the patcher's free memory allows.
                undo.enter_context(holding(model, {"get_free_memory": lambda device: 0} if way.unbatched else {}))
            if run.policy.tuned:
                undo.enter_context(strict_math())
            features = [OwnInput(run, guider, found), check, pacing, *([] if way.unbatched else self._savings)]
            undo.enter_context(attached(run, [self._restoring, *features]))
            skips = undo.enter_context(watching_skips(guider, found)) if found.may_skip else None
            result = _watched(self._watch, self._sample, self._callback, steps)

        outcome = run.outcome
        outcome.precision = dtype_name(way.dtype)
        outcome.stock_precision = self._precision.stocks
        outcome.steps = skips.steps(steps, found) if skips else Steps(steps, steps)
        outcome.steps.forecastable = check.forecastable
        if outcome.steps.skipped:
            outcome.details.append(f"with {outcome.steps.skipped} calls skipped by another node")
        if way.unbatched:
            outcome.details.append("conditions unbatched")
        return result

    def _is_too_coarse(self, error: Exception) -> bool:
        may_change = self._precision.asked == "auto" and self._way.dtype != torch.float32
        return is_non_finite(error) and may_change and not certain_fault(self._given)

    def _in_fp32(self, way: Way, where: str) -> Way:
        self._run.warn(
            f"{where} gave NaN or infinity in {dtype_name(way.dtype)}, so the run is redone in fp32.",
            set_precision("bf16" if way.dtype == torch.float16 else "fp32", ", which saves the failed attempt"),
        )
        return self._afresh(way._replace(dtype=torch.float32))

    def _unbatched(self, way: Way, failure: str) -> Way:
        self._run.warn(
            "out of memory, so other models are unloaded and the run is redone one condition at a time.",
            Advice("Use a smaller size, batch or frame count, or an fp8 model."),
        )
        way = self._afresh(way._replace(unbatched=True))
        management.unload_all_models()
        management.soft_empty_cache()
        return way

    def _afresh(self, way: Way, failure: str = "") -> Way:
        """Undo what the failed attempt has left."""
        end_attempt()
        clean_up(self._guider)
        torch.set_rng_state(self._cpu_noise)
        if self._device_noise is not None:
            torch.cuda.set_rng_state(self._device_noise, self._run.device)
        for feature in self._savings:
            feature.reset()
        return way

    def _copy_conditions(self) -> None:
        self._guider.conds = {name: [dict(cond) for cond in listed] for name, listed in self._given.conds.items()}

    def _first_step_again(self) -> None:
        def stop(*arguments: object) -> None:
            raise NinodesError

        self._afresh(self._way)
        self._copy_conditions()
        self._sample(stop)

    def _free_kept_weights(self) -> bool:
        return make_way(list(models_of(self._guider).values()), self._latent.numel())

    def _memory_advice(self) -> str:
        if self._free_kept_weights():
            return "Sampling ran out of memory beside kept weights. Run it again: it will now do without them."
        model = self._guider.model_patcher
        unbatched = self._way.unbatched
        tried = "even one condition at a time" if unbatched else "and another node's patch rules out a second try"
        estimate = estimated_memory(model, self._latent.shape, self._given.conds)[1]
        return (
            f"Sampling ran out of memory, {tried}. The weights take {size_text(model.model_size())}, "
            f"the latent {list(self._latent.shape)} needs about {size_text(estimate)} more, and the device has "
            f"{size_text(self._run.hardware.device_total)}. Use a smaller size, batch or frame count, or an fp8 model."
        )


def _watched(watch: StepWatch, attempt: Callable[..., Tensor], callback: Any, steps: int) -> Tensor:
    def after_step(step: int, denoised: Tensor, *others: Any) -> Any:
        watch.note(f"step {step + 1} of {steps}", denoised)
        return callback(step, denoised, *others) if callback else None

    result = attempt(after_step)
    watch.note(f"the end of step {steps}", result, wait=True)
    return result


def _non_finite_advice(given: Inputs, dtype: torch.dtype, precision: str, patched: bool) -> str:
    """The cause of a non-finite step, and what to do."""
    if fault := certain_fault(given):
        return fault
    fault = likely_fault(given)
    if dtype != torch.float32:
        advice = "Set precision to auto or fp32."
        if precision == "auto":
            advice = (
                "Another node's patch may keep state from that attempt, so it cannot be redone from here. "
                "Set precision to fp32, and run it again."
            )
        return f"{fault} If that is as you meant it, the precision may be too low. {advice}" if fault else advice
    suspects = "another pack's patch, " if patched else ""
    return fault or (
        f"The prompts, the latent and the sigmas are sound. Likely causes: {suspects}a damaged model file, a LoRA that "
        "is too strong or made for another model, or an extreme cfg."
    )
