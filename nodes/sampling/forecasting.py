"""Forecast steps in any sampler's run. They need only what the guider returns, so no architecture matters."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import comfy.model_sampling
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...rocm_ninodes.records.outcome import STOCK
from ...rocm_ninodes.sampling.advice import check_speed, forecast_advice
from ...rocm_ninodes.sampling.forecast import LEAST_CALLS, Forecaster, Schedule, allowed_calls
from ..run import Run, perform
from .changes import Changes
from .feature import Feature, attached

KEY = "rocm_ninodes_forecast"
_ONE_CALL = "euler lms dpmpp_2m ipndm ipndm_v deis res_multistep gradient_estimation unipc unipc_bh2"
_CALLS_PER_STEP = {**dict.fromkeys(_ONE_CALL.split(), 1), "heun": 2, "dpm_2": 2, "exp_heun_2_x0": 2}
"""The samplers that follow one smooth path, by their function's name."""
_SMOOTH_WITHOUT_ETA = {"euler_ancestral": 1, "dpmpp_2m_sde": 1, "dpmpp_2m_sde_gpu": 1}
_STEP_CACHES = (
    "easycache",
    "lazycache",
    "teacache",
    "magcache",
    "seacache",
    "fbcache",
    "deepcache",
    "cachedit",
    "firstblockcache",
    "taylorseer",
    "spectrum",
    "wavespeed",
)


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

    def __init__(self, run: Run, guider: Any, sampler: Any, sigmas: Tensor, mask: Tensor | None) -> None:
        super().__init__(run, guider)
        self.speed: float = guider.model_options[KEY]
        self._sampler, self._mask, sampling = sampler, mask, guider.inner_model.model_sampling
        self.schedule = Schedule(
            sigmas.tolist(),
            isinstance(sampling, comfy.model_sampling.CONST),
            float(sampling.sigmas[len(sampling.sigmas) // 2]) if hasattr(sampling, "sigmas") else 1.0,
            type(sampling).calculate_denoised is comfy.model_sampling.EPS.calculate_denoised,
            _calls_per_step(sampler) or 1,
        )
        steps, each = self.schedule.steps, self.schedule.calls_per_step
        self._whole = (steps - 1) * each + 1 if self.schedule.sigmas[-1] == 0 else steps * each
        self.allowed = allowed_calls(steps, self._whole, self.speed)
        self.forecaster: Forecaster | None = None

    def objection(self) -> str | None:
        sigmas, options = self.schedule.sigmas, self.guider.model_options
        if self.speed == 1:
            return "speed is 1"
        if _calls_per_step(self._sampler) is None:
            return (
                "this sampler adds fresh noise at each step, or is not one that a forecast can follow. "
                "Use euler, dpmpp_2m, res_multistep or uni_pc"
            )
        if not self.schedule.flow and "unipc" in self._sampler.sampler_function.__name__:
            return "with this kind of model, uni_pc does better on fewer steps than on forecasts. Use dpmpp_2m"
        if self.allowed == self._whole:
            return f"a forecast needs at least {LEAST_CALLS} real steps, and more steps than that to save any"
        if any(a <= b * 1.002 for a, b in pairwise(sigmas)):
            return "the noise level does not fall from each step to the next"
        if cache := step_cache(options):
            return f"another node skips steps already ({cache}). Keep only one of the two"
        module = type(self.guider).predict_noise.__module__  # ComfyUI imports its extra nodes under their full paths
        if not module.startswith("comfy.") and "comfy_extras" not in module:
            return "the guider comes from another pack, and may change its guidance unseen"
        if "denoise_mask_function" in options and self._mask is not None:
            return "the mask changes at every step"
        return None

    @contextmanager
    def attached(self) -> Iterator[None]:
        changes, sigmas = Changes(self.guider), self.schedule.sigmas
        due = [
            step
            for step in range(1, len(sigmas) - 1)
            if changes.scheduled(sigmas[step]) != changes.scheduled(sigmas[step - 1])
        ]
        forecaster = self.forecaster = Forecaster(
            self.schedule, self.allowed, due, _packed_sizes(self.guider), self._mask
        )
        seen: Hashable = None

        def predict(executor: Any, x: Tensor, timestep: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal seen
            sigma = float(timestep.flatten()[0])
            before, seen = seen, changes.now(sigma)
            changed = before is not None and before != seen
            if changed:
                self.counts["changes of prompt or guidance"] += 1
            return forecaster.denoise(x, sigma, lambda x: executor(x, timestep, *args, **kwargs), changed)

        with self.wrapping(
            WrappersMP.PREDICT_NOISE, predict
        ):  # innermost, where other wrappers have set this step's cfg
            yield


def _sample(executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Each attempt at a run comes through here, and gets a feature of its own."""

    def work(run: Run, **recorded: Any) -> Tensor:
        mask = args[4] if len(args) > 4 else kwargs.get("denoise_mask")
        feature = Forecast(run, guider, executor.class_obj, sigmas, mask)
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
    outcome, forecaster, steps = run.outcome, feature.forecaster, feature.schedule.steps
    if forecaster is None:
        outcome.route, outcome.work, outcome.reason = (
            STOCK,
            f"all {steps} steps ran",
            outcome.aside.pop(feature.absence),
        )
        if feature.speed > 1:
            outcome.advice.append(f"ROCm Forecast Steps did nothing, because {outcome.reason}.")
    else:
        calls, miss = forecaster.real + forecaster.forecast, forecaster.miss()
        outcome.work = f"the model ran on {forecaster.real} of {calls} {'steps' if calls == steps else 'calls'}"
        outcome.figures = {"real": forecaster.real, "forecast": forecaster.forecast} | (
            {} if miss is None else {"miss": miss}
        )
        if forecaster.real > calls / feature.speed + 1e-6:
            forced = forecaster.real > feature.allowed
            why = (
                "each change of prompt or guidance needs one" if forced else f"a forecast needs at least {LEAST_CALLS}"
            )
            outcome.details.append(f"which is more than speed {feature.speed:g} asks for: {why}")
        if forecaster.forecast:
            outcome.details.append(forecast_advice(miss))
    run.tell(outcome.summary)


def _calls_per_step(sampler: Any) -> int | None:
    function, options = getattr(sampler, "sampler_function", None), getattr(sampler, "extra_options", {})
    if not getattr(function, "__module__", "").startswith("comfy.") or options.get("s_churn"):
        return None
    name = getattr(function, "__name__", "").removeprefix("sample_")
    return _CALLS_PER_STEP.get(name) or (_SMOOTH_WITHOUT_ETA.get(name) if options.get("eta") == 0 else None)


def step_cache(options: dict[str, Any]) -> str | None:
    """Step caches have no common mark, so they are known by their names."""
    inner, wrapper = options["transformer_options"], options.get("model_function_wrapper")
    names = [*options, *inner, *(key for keyed in inner.get("wrappers", {}).values() for key in keyed)]
    names += [getattr(wrapper, "__module__", ""), getattr(wrapper, "__qualname__", type(wrapper).__name__)]
    text = " ".join(map(str, names)).lower().replace("_", "").replace("-", "")
    return next((name for name in _STEP_CACHES if name in text), None)


def _packed_sizes(guider: Any) -> list[int]:
    """Of the video and the audio, where a model samples both as one row."""
    shapes = getattr(guider.inner_model, "latent_shapes", None)
    for cond in (cond for listed in guider.conds.values() for cond in listed or ()):
        shapes = getattr(cond.get("model_conds", {}).get("latent_shapes"), "cond", shapes)
    return [math.prod(shape[1:]) for shape in shapes] if shapes and len(shapes) > 1 else []
