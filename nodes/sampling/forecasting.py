"""Forecast steps in any sampler's run. They need only what the guider returns, so no architecture matters."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...rocm_ninodes.records.outcome import STOCK, Advice, Aside
from ...rocm_ninodes.sampling import advice
from ...rocm_ninodes.sampling.forecast import Forecaster
from ...rocm_ninodes.sampling.schedule import allowed_calls
from ..host import needs
from ..host.changes import State
from ..host.patchers import Attributes
from ..host.survey import Survey, survey
from ..run.fallback import optional
from ..run.life import for_current_node, in_force
from ..run.running import Run, perform
from .eligibility import ONE_OF_TWO, Eligibility
from .feature import Feature, attached
from .skips import Skips, watching_skips

KEY = "rocm_ninodes_forecast"
_ARGUMENTS = ("extra_args", "callback", "noise", "latent_image", "denoise_mask")
_SKIPPED_TOO = f"another node skips steps too. {ONE_OF_TWO}"


def forecasting(model: Any, speed: float | None) -> Attributes:
    """What makes a patcher forecast at this speed, in place of any that it had. None is the running prompt's."""
    if speed is not None:
        advice.check_speed(speed)
    others = {key: listed for key, listed in model.wrappers.get(WrappersMP.SAMPLER_SAMPLE, {}).items() if key != KEY}
    return {"wrappers": {**model.wrappers, WrappersMP.SAMPLER_SAMPLE: {**others, KEY: [partial(_sample, speed)]}}}


def set_forecasting(model: Any) -> Attributes:
    """The same if the setting asks for it. That yields to a node which the user has placed."""
    is_wanted = for_current_node().forecast and not needs.FORECASTS.lack
    return forecasting(model, None) if is_wanted and not _forecasts(model) else {}


def _forecasts(model: Any) -> bool:
    return KEY in model.wrappers.get(WrappersMP.SAMPLER_SAMPLE, {})


class Forecast(Feature):
    """The model runs on some steps, and its output is forecast on the others."""

    absence = "nothing is forecast"
    service = needs.FORECASTS

    def __init__(self, run: Run, guider: Any, survey: Survey, rules: Eligibility, given: Any, skips: Skips) -> None:
        super().__init__(run, guider, survey)
        self.rules = rules
        self.skips = skips
        self._shape = given["noise"].shape
        self._mask = given.get("denoise_mask")
        self.wary = False
        """Whether it allows for a change of guidance that nothing announces."""
        self.extra = self.changes = 0
        """The real calls that are set aside for changes of prompt or guidance, and the changes that came."""
        self.forecaster: Forecaster | None = None
        self.stopped: str | None = None
        """Why it gave up during the run."""
        self._index = -1
        self._state: State | None = None

    def objection(self) -> str | None:
        return self.rules.objection()

    @contextmanager
    def attached(self) -> Iterator[None]:
        schedule = self.rules.schedule
        least = self.rules.needs
        due = self.rules.changes.among([call.sigma for call in schedule.calls])
        # Another pack's wrapper may set cfg on any step, and the run must then still have something left to save.
        wrappers = self.guider.model_options["transformer_options"]["wrappers"][WrappersMP.PREDICT_NOISE]
        self.wary = not due and any(not str(key).startswith("rocm_ninodes") for key in wrappers)
        self.extra = (1 if self.wary else len(due)) * (2 + least.per_change)
        allowed = allowed_calls(len(schedule.calls), self.rules.speed, least.calls, self.extra)
        self.forecaster = Forecaster(schedule, allowed, due, _packed_sizes(self.guider), self._mask, least.per_change)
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
            with self.rules.changes.undone(state):
                return model(x)

        if not previous < index < len(self.rules.schedule.calls) or x.shape != self._shape:
            stop("another node asks the model about other pictures than the sampler's")
            return model(x)
        if index > previous + 1:  # a wrapper around this one has answered in the model's place
            stop(_SKIPPED_TOO)
        before, self._state = self._state, self.rules.changes.now(float(timestep.flatten()[0]))
        self.skips.note_forecast(True)
        if before is None or before == self._state:
            return forecaster.denoise(x, index, model)
        self.changes += 1
        return forecaster.denoise(x, index, model, partial(former, before))


class ForecastCheck(Feature):
    """After a long run without forecasts: whether the report may advise them."""

    absence = "forecast steps are not suggested"
    forecastable = False

    def concerns_model(self) -> bool:
        return not (_forecasts(self.guider.model_patcher) or needs.FORECASTS.lack)

    def attached(self) -> AbstractContextManager[object]:
        def sample(executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = executor(guider, sigmas, *args, **kwargs)
            if time.perf_counter() - started >= advice.LONG_SECONDS:
                with optional(self.run, self.absence):
                    masked = (dict(zip(_ARGUMENTS, args, strict=False)) | kwargs).get("denoise_mask") is not None
                    rules = Eligibility(guider, executor.class_obj, sigmas, masked, advice.DEFAULT_SPEED, self.survey)
                    self.forecastable = not (self.survey.foreign or rules.objection() or rules.run_info.changes)
            return result

        return self.wrapping(WrappersMP.SAMPLER_SAMPLE, sample)


def _sample(placed: float | None, executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each attempt at a run comes through here, and gets a feature of its own."""
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    if (speed := placed or in_force().forecast_speed) is None:
        return executor(guider, sigmas, *args, **kwargs)

    def work(run: Run, **recorded: Any) -> Tensor:
        feature = None
        with ExitStack() as undo:
            with optional(run, Forecast.absence):
                found = survey(guider, executor.class_obj)
                masked = given.get("denoise_mask") is not None
                rules = Eligibility(guider, executor.class_obj, sigmas, masked, speed, found)
                feature = Forecast(run, guider, found, rules, given, undo.enter_context(watching_skips(guider, found)))
                undo.enter_context(attached(run, [feature]))
            result: Tensor = executor(guider, sigmas, *args, **kwargs)
        if feature is None:
            run.leave_to_stock("nothing was forecast", run.outcome.aside.pop().cause)
            return result
        if feature.forecaster and (remainder := feature.forecaster.remainder()) is not None:
            result = result + guider.inner_model.model_sampling.inverse_noise_scaling(sigmas[-1], remainder)
        _record(run, feature)
        return result

    device = guider.model_patcher.load_device
    return perform("NinodesForecastSteps.sample", "forecast", device, work, sigmas=sigmas, speed=speed)


def _record(run: Run, feature: Forecast) -> None:
    outcome = run.outcome
    rules = feature.rules
    forecaster = feature.forecaster
    calls = feature.skips.calls
    steps = outcome.steps = feature.skips.steps(rules.schedule.steps, feature.survey)
    steps.forecast = feature.skips.forecasts
    steps.real += forecaster.repeats if forecaster else 0
    unit = "steps" if calls == steps.total else "calls"
    outcome.work = f"the model ran on {'at most ' if steps.unseen else ''}{steps.real} of {calls} {unit}"
    if steps.skipped:
        outcome.details.append(f"another node skipped {steps.skipped}")
    if forecaster is None:
        outcome.route, outcome.reason = STOCK, outcome.aside.pop().cause
        if not steps.skipped:
            outcome.work = "nothing was forecast" if steps.unseen else f"all {steps.total} steps ran"
        if rules.speed > 1:
            outcome.advice.append(Advice(f"It did nothing, because {outcome.reason}.", "speed"))
        return
    if forecaster.repeats:
        outcome.details.append("counting twice each one on which another node changed the guidance")
    if feature.stopped:
        remedy = Advice(f"It stopped forecasting, because {feature.stopped}.", "speed")
        outcome.aside.append(Aside("forecasting stopped", feature.stopped, True, remedy))
    elif steps.real > calls / rules.speed + 1e-6:
        why = f"a forecast of this sampler{rules.run_info.at_cfg} needs at least {rules.needs.calls}"
        if feature.changes:
            why = "each change of prompt or guidance takes up to four more"
        elif feature.wary and not steps.forecast:
            why = "another node may change the guidance at any step, which would leave too little to save"
        outcome.details.append(f"which is more than speed {rules.speed:g} asks for: {why}")
    if steps.forecast:
        steps.miss = forecaster.miss()
        off = "" if steps.miss is None else f"forecasts were {steps.miss:.0%} off the real steps that followed: "
        outcome.details.append(f"and {off}{advice.likeness(steps.miss)}")
        outcome.used.append("forecast steps")
        outcome.advice += filter(
            None, [advice.speed_advice(steps.miss, rules.speed, calls, rules.needs, feature.extra)]
        )


def _packed_sizes(guider: Any) -> list[int]:
    """Of the video and the audio, where a model samples both as one row."""
    shapes = getattr(guider.inner_model, "latent_shapes", None)
    for cond in (cond for listed in guider.conds.values() for cond in listed or ()):
        shapes = getattr(cond.get("model_conds", {}).get("latent_shapes"), "cond", shapes)
    return [math.prod(shape[1:]) for shape in shapes] if shapes and len(shapes) > 1 else []
