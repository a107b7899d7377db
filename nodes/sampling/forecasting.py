"""Forecast steps in any sampler's run. They need only what the guider returns, so no architecture matters."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import comfy.model_sampling
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...rocm_ninodes.records.outcome import STOCK
from ...rocm_ninodes.sampling.advice import check_speed, forecast_advice, speed_advice
from ...rocm_ninodes.sampling.forecast import Forecaster
from ...rocm_ninodes.sampling.needs import Course, Needs, needs_of, sampler_objection
from ...rocm_ninodes.sampling.schedule import Schedule, allowed_calls
from ..foreign import home_of
from ..run import Run, perform
from .changes import Changes, State, cfg_of
from .feature import Feature, attached
from .patches import has_unknown_patch
from .skips import Skips, has_stock_cache, watching_skips
from .smooth import evenly_spaced, rehearsed, smooth_name

KEY = "rocm_ninodes_forecast"
_CHANGES = "changes of prompt or guidance"

_ONE_OF_TWO = "Keep only one of the two"
_SKIPPED_TOO = f"another node skips steps too. {_ONE_OF_TWO}"


def with_forecast(model: Any, speed: float) -> Any:
    """A clone that forecasts at this speed, in place of any that it had."""
    check_speed(speed)
    clone = model.clone()
    clone.model_options[KEY] = speed
    clone.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, KEY)
    clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, _sample)
    return clone


class Forecast(Feature):
    """The model runs on some steps, and its output is forecast on the others."""

    absence = "nothing is forecast"

    def __init__(
        self, run: Run, guider: Any, sampler: Any, sigmas: Tensor, noise: Tensor, mask: Tensor | None, skips: Skips
    ) -> None:
        super().__init__(run, guider)
        self.speed: float = guider.model_options[KEY]
        self.skips, self._sampler, self._shape, self._mask = skips, sampler, noise.shape, mask
        sampling = guider.inner_model.model_sampling
        self.schedule = Schedule(
            sigmas.tolist(),
            isinstance(sampling, comfy.model_sampling.CONST),
            float(sampling.sigmas[len(sampling.sigmas) // 2]) if hasattr(sampling, "sigmas") else 1.0,
            getattr(type(sampling), "calculate_denoised", None) is comfy.model_sampling.EPS.calculate_denoised,
        )

        self.wary = False
        """Whether it allows for a change of guidance that nothing announces."""
        self.forecaster: Forecaster | None = None
        self.stopped: str | None = None
        """Why it gave up during the run."""
        self._index = -1
        self._state: State | None = None

    @cached_property
    def _changes(self) -> Changes:
        return Changes(self.guider)

    @cached_property
    def course(self) -> Course:
        """Only for a guider of ComfyUI's own."""
        changes = bool(self._changes.among(self.schedule.sigmas[:-1]))
        even = evenly_spaced(self.schedule.sigmas, self.guider.inner_model.model_sampling)
        return Course(self.schedule, self.speed, cfg_of(self.guider), changes, even)

    @property
    def needs(self) -> Needs:
        """Of this run's sampler."""
        return needs_of(smooth_name(self._sampler), self.course)

    def objection(self) -> str | None:
        if self.speed == 1:
            return "speed is 1"
        if reason := self._ruled_out():
            return reason
        # All that the user can mend, so that following the advice is enough.
        reasons = [sampler_objection(smooth_name(self._sampler), self.course) or self._rehearse()]
        if has_stock_cache(self.guider):
            reasons.insert(0, f"another node skips steps already (EasyCache or LazyCache). {_ONE_OF_TWO}")
        return ". Also, ".join(filter(None, reasons)) or None

    def _ruled_out(self) -> str | None:
        """With any sampler."""
        # ComfyUI imports its extra nodes under their full paths.
        methods = (getattr(self.guider, name, None) for name in ("predict_noise", "__call__"))
        if not all(home.startswith("comfy.") or "comfy_extras" in home for home in map(home_of, methods)):
            return "the guider comes from another pack, and may change its guidance unseen"
        sigmas, euler = self.schedule.sigmas, needs_of("euler", self.course)
        if self.schedule.steps < euler.steps:
            least = f"at least {euler.calls} real steps, in a run of {euler.steps} or more"
            return f"a forecast{self.course.at_cfg} needs {least}"
        if not all(a > b >= 0 for a, b in pairwise(sigmas)):
            return "the noise level does not fall from each step to the next"

        if "denoise_mask_function" in self.guider.model_options and self._mask is not None:
            return "the mask changes at every step"
        return None

    def _rehearse(self) -> str | None:
        """Learn the sampler's calls. Returns an objection if they are such that no forecast is safe."""
        schedule = replace(self.schedule, heed=self.needs.heed)
        try:
            self.schedule = schedule = rehearsed(schedule, self._sampler, self.guider)
        except (RuntimeError, ValueError, ArithmeticError, IndexError) as error:
            return f"this sampler fails on these noise levels ({error}). Use euler"
        leverages = map(schedule.leverage, range(len(schedule.calls)))
        if all(each and math.isfinite(each) for each in leverages) and all(call.sigma > 0 for call in schedule.calls):
            return None
        return "this sampler cannot calculate with some of these noise levels. Use euler"

    @contextmanager
    def attached(self) -> Iterator[None]:
        calls, per_change = self.schedule.calls, self.needs.per_change
        due = self._changes.among([call.sigma for call in calls])
        # Another pack's wrapper may set cfg on any step, and the run must then still have something left to save.
        wrappers = self.guider.model_options["transformer_options"]["wrappers"][WrappersMP.PREDICT_NOISE]
        self.wary = not due and any(not str(key).startswith("rocm_ninodes") for key in wrappers)
        expected = 1 if self.wary else len(due)
        allowed = allowed_calls(len(calls), self.speed, self.needs.calls, expected * (2 + per_change))
        self.forecaster = Forecaster(self.schedule, allowed, due, _packed_sizes(self.guider), self._mask, per_change)
        # Innermost, where other wrappers have set this step's cfg.
        with self.wrapping(WrappersMP.PREDICT_NOISE, partial(self._predict, self.forecaster)):
            yield

    def _predict(
        self, forecaster: Forecaster, executor: Any, x: Tensor, timestep: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        previous, index = self._index, self.skips.calls - 1
        self._index = index

        def stop(reason: str) -> None:
            self.stopped, forecaster.stopped = self.stopped or reason, True

        def model(x: Tensor) -> Tensor:
            self.skips.note_forecast(False)
            picture: Tensor = executor(x, timestep, *args, **kw)
            if self.skips.count(slice(index, None)):
                stop(_SKIPPED_TOO)
            return picture

        def former(state: State, x: Tensor) -> Tensor:
            with self._changes.undone(state):
                return model(x)

        if not previous < index < len(self.schedule.calls) or x.shape != self._shape:
            stop("another node asks the model about other pictures than the sampler's")
            return model(x)
        if index > previous + 1:  # a wrapper around this one has answered in the model's place
            stop(_SKIPPED_TOO)
        before, self._state = self._state, self._changes.now(float(timestep.flatten()[0]))
        self.skips.note_forecast(True)
        if before is None or before == self._state:
            return forecaster.denoise(x, index, model)
        self.counts[_CHANGES] += 1
        return forecaster.denoise(x, index, model, partial(former, before))


def _sample(executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Each attempt at a run comes through here, and gets a feature of its own."""
    given = dict(zip(("extra_args", "callback", "noise", "latent_image", "denoise_mask"), args, strict=False)) | kwargs
    sampler = executor.class_obj

    def work(run: Run, **recorded: Any) -> Tensor:
        if has_unknown_patch(guider, sampler):
            run.outcome.figures["unknown patches"] = 1
        with watching_skips(guider) as skips:
            feature = Forecast(run, guider, sampler, sigmas, given["noise"], given.get("denoise_mask"), skips)
            with attached(run, [feature]):
                result: Tensor = executor(guider, sigmas, *args, **kwargs)
        if feature.forecaster and (remainder := feature.forecaster.remainder()) is not None:
            result = result + guider.inner_model.model_sampling.inverse_noise_scaling(sigmas[-1], remainder)
        _report(run, feature)
        return result

    return perform(
        "NinodesForecastSteps.sample",
        guider.model_patcher.load_device,
        work,
        sigmas=sigmas,
        speed=guider.model_options[KEY],
    )


def _report(run: Run, feature: Forecast) -> None:
    outcome, skips, steps = run.outcome, feature.skips, feature.schedule.steps
    skipped, forecasts = skips.count(), skips.forecasts
    repeats = feature.forecaster.repeats if feature.forecaster else 0
    real, unit = skips.calls + repeats - forecasts - skipped, "steps" if skips.calls == steps else "calls"
    cacheable = "unknown patches" in outcome.figures or has_stock_cache(feature.guider)
    unsure = cacheable and not skips.seen
    if cacheable or skipped:
        skips.record(outcome, steps)
    outcome.work = f"the model ran on {'at most ' if unsure else ''}{real} of {skips.calls} {unit}"
    if repeats:
        outcome.details.append("counting twice each one on which another node changed the guidance")
    if skipped:
        outcome.details.append(f"another node skipped {skipped}")

    if feature.forecaster is None:
        outcome.route, outcome.reason = STOCK, outcome.aside.pop(feature.absence)
        if not skipped:
            outcome.work = "nothing was forecast" if unsure else f"all {steps} steps ran"
        if feature.speed > 1:
            outcome.advice.append(f"ROCm Forecast Steps did nothing, because {outcome.reason}.")
    else:
        outcome.figures |= {"real": real, "forecast": forecasts}
        if feature.stopped:
            outcome.aside["forecasting stopped"] = feature.stopped
            outcome.advice.append(f"ROCm Forecast Steps stopped forecasting, because {feature.stopped}.")
        elif real > skips.calls / feature.speed + 1e-6:
            why = f"a forecast of this sampler{feature.course.at_cfg} needs at least {feature.needs.calls}"
            if feature.counts[_CHANGES]:
                why = "each change of prompt or guidance takes up to four more"
            elif feature.wary and not forecasts:
                why = "another node may change the guidance at any step, which would leave too little to save"

            outcome.details.append(f"which is more than speed {feature.speed:g} asks for: {why}")
        if (miss := feature.forecaster.miss()) is not None:
            outcome.figures["miss"] = miss
        if forecasts:
            outcome.details.append(forecast_advice(miss))
            outcome.advice += filter(None, [speed_advice(miss)])
    run.tell(outcome.summary)


def _packed_sizes(guider: Any) -> list[int]:
    """Of the video and the audio, where a model samples both as one row."""
    shapes = getattr(guider.inner_model, "latent_shapes", None)
    for cond in (cond for listed in guider.conds.values() for cond in listed or ()):
        shapes = getattr(cond.get("model_conds", {}).get("latent_shapes"), "cond", shapes)
    return [math.prod(shape[1:]) for shape in shapes] if shapes and len(shapes) > 1 else []
