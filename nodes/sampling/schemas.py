"""The nodes that take a MODEL. The sampling itself is ComfyUI's."""

from functools import partial
from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.sampling.advice import DEFAULT_SPEED, SPEEDS
from ...rocm_ninodes.workflows.twins import PREFIX
from ..host import needs
from ..host.bypassed import call_stock
from ..host.patchers import compute_dtype
from ..run.life import in_force
from ..run.running import Run, perform
from ..schema import Node, node_schema, precision_input
from .feature import models_of
from .forecasting import forecasting
from .models import changed_clone, tuned_for_a_run
from .wrappers import check_start, tuning

_PRECISION = (
    "How finely the model calculates. auto keeps ComfyUI's choice, and samples again in fp32 if the picture would be "
    "black. fp32 is several times slower."
)
_PROBLEMS = ["black image", "black picture", "out of memory"]
_MAX_STEPS = 10000
_IDLE = "no steps to run"


def _seed_input(name: str) -> io.Int.Input:
    tooltip = "The same number gives the same picture again."
    return io.Int.Input(name, default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip=tooltip)


def _cfg_input() -> io.Float.Input:
    tooltip = "How strongly the prompt steers."
    return io.Float.Input("cfg", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip=tooltip)


def _prompt_inputs() -> list[Any]:
    return [
        io.Conditioning.Input("positive", tooltip="What the picture should show."),
        io.Conditioning.Input("negative", tooltip="What it should not show."),
    ]


def _latent_input() -> io.Latent.Input:
    return io.Latent.Input("latent_image", tooltip="An empty latent, or an encoded picture to start from.")


def _custom_inputs() -> list[Any]:
    return [
        io.Sampler.Input("sampler", tooltip="The method that takes each step."),
        io.Sigmas.Input("sigmas", tooltip="The noise level of each step, from a scheduler node."),
        _latent_input(),
        precision_input(_PRECISION),
    ]


def _custom_outputs() -> list[Any]:
    return [
        io.Latent.Output(display_name="output", tooltip="The latent after the last step, with any noise that is left."),
        io.Latent.Output(display_name="denoised_output", tooltip="The model's last guess at the finished latent."),
    ]


def _sampling_inputs() -> list[Any]:
    choices = comfy.samplers.KSampler
    return [
        io.Int.Input(
            "steps", default=20, min=1, max=_MAX_STEPS, tooltip="More steps give more detail, and take longer."
        ),
        _cfg_input(),
        io.Combo.Input("sampler_name", options=choices.SAMPLERS, tooltip="The method that takes each step."),
        io.Combo.Input("scheduler", options=choices.SCHEDULERS, tooltip="How the noise level falls over the steps."),
        *_prompt_inputs(),
        _latent_input(),
    ]


def _model_input() -> io.Model.Input:
    return io.Model.Input("model", tooltip="The model that makes the picture. It stays as it is.")


def _latent_output() -> io.Latent.Output:
    return io.Latent.Output(tooltip="The finished latent, for a VAE to decode.")


def _sample(name: str, run: Run, precision: str, **inputs: Any) -> Any:
    """Stock's node `name`, with its model or its guider's tuned meanwhile. As in a capture, one output is bare."""
    check_start(inputs["latent_image"]["samples"])
    run.outcome.work = _IDLE
    with tuned_for_a_run(models_of(inputs["guider"]).values() if "guider" in inputs else [inputs["model"]], precision):
        result = call_stock(name, **inputs)
    if needs.SAMPLING.lack:
        run.leave_to_stock("sampled as stock does", needs.SAMPLING.lack)
    elif "guider" in inputs and len(inputs["sigmas"]) and run.outcome.work == _IDLE:
        reason = "the guider comes from another pack and samples by itself. Put ROCm Tune Model before it"
        run.leave_to_stock("sampled as stock does", reason)
    return result if len(result) > 1 else result[0]


def _tune(run: Run, model: Any, precision: str) -> Any:
    tuned = changed_clone(run, model, partial(tuning, precision=precision), needs.SAMPLING)
    if tuned is not model:
        run.outcome.work = f"{type(model.model).__name__} set to sample in {dtype_name(compute_dtype(tuned))}"
    return tuned


def _forecast(run: Run, model: Any, speed: float) -> Any:
    run.outcome.work = f"{type(model.model).__name__} set to forecast at speed {speed:g}"
    return changed_clone(run, model, partial(forecasting, speed=speed), needs.FORECASTS)


class _Sampler(Node):
    @classmethod
    def state(cls, **inputs: Any) -> object:
        return in_force().forecast_speed

    @classmethod
    def execute(cls, precision: str = "auto", **inputs: Any) -> io.NodeOutput:
        name = cls.define_schema().node_id
        model = inputs["guider"].model_patcher if "guider" in inputs else inputs["model"]
        work = partial(_sample, name.removeprefix(PREFIX))
        result = perform(name, "sample", model.load_device, work, precision=precision, **inputs)
        return io.NodeOutput(*result) if isinstance(result, tuple) else io.NodeOutput(result)


class NinodesKSampler(_Sampler):
    """Stock's KSampler under the policy."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "How much of the starting latent is replaced: 1 is all of it."
        denoise = io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip=tooltip)
        return node_schema(
            "KSampler",
            "KSampler",
            "Samples as KSampler does, with exact savings on video, memory headroom, and no black pictures.",
            [_model_input(), _seed_input("seed"), *_sampling_inputs(), denoise, precision_input(_PRECISION)],
            [_latent_output()],
            ["sampler", "denoise", "txt2img", "img2img", *_PROBLEMS],
        )


class NinodesKSamplerAdvanced(_Sampler):
    """Stock's KSamplerAdvanced under the policy."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        def switch(name: str, options: list[str], tooltip: str) -> io.Combo.Input:
            return io.Combo.Input(name, options=options, advanced=True, tooltip=tooltip)

        def step(name: str, default: int, tooltip: str) -> io.Int.Input:
            return io.Int.Input(name, default=default, min=0, max=_MAX_STEPS, advanced=True, tooltip=tooltip)

        inputs = [
            _model_input(),
            switch("add_noise", ["enable", "disable"], "Disable it to go on from another sampler's leftover noise."),
            _seed_input("noise_seed"),
            *_sampling_inputs(),
            step("start_at_step", 0, "The first step that this node runs."),
            step("end_at_step", _MAX_STEPS, "The step before which it stops."),
            switch("return_with_leftover_noise", ["disable", "enable"], "Enable it if another sampler goes on."),
            precision_input(_PRECISION),
        ]
        return node_schema(
            "KSamplerAdvanced",
            "KSampler (Advanced)",
            "Runs a range of steps as KSampler (Advanced) does, with the savings and guards of ROCm KSampler.",
            inputs,
            [_latent_output()],
            ["sampler", "two stage", "refiner", *_PROBLEMS],
        )


class NinodesSamplerCustom(_Sampler):
    """Stock's SamplerCustom under the policy."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "Turn it off to go on from another sampler's leftover noise."
        noise = [io.Boolean.Input("add_noise", default=True, advanced=True, tooltip=tooltip), _seed_input("noise_seed")]
        return node_schema(
            "SamplerCustom",
            "SamplerCustom",
            "Samples as SamplerCustom does, with the savings and guards of ROCm KSampler.",
            [_model_input(), *noise, _cfg_input(), *_prompt_inputs(), *_custom_inputs()],
            _custom_outputs(),
            ["custom sampler", *_PROBLEMS],
        )


class NinodesSamplerCustomAdvanced(_Sampler):
    """Stock's SamplerCustomAdvanced under the policy."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Noise.Input("noise", tooltip="The noise to add, from RandomNoise or DisableNoise."),
            io.Guider.Input("guider", tooltip="The model with its prompts, from a guider node. It stays as it is."),
        ]
        return node_schema(
            "SamplerCustomAdvanced",
            "SamplerCustomAdvanced",
            "Samples as SamplerCustomAdvanced does, with the savings and guards of ROCm KSampler.",
            [*inputs, *_custom_inputs()],
            _custom_outputs(),
            ["custom sampler", "guider", *_PROBLEMS],
        )


class NinodesTuneModel(Node):
    """Gives what our samplers apply to every other sampler."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "TuneModel",
            "Tune Model",
            "Returns a model that brings the savings and guards of ROCm KSampler to any sampler node.",
            [_model_input(), precision_input(_PRECISION)],
            [io.Model.Output(tooltip="The tuned model. It shares the original's weights.")],
            ["custom sampler", "nan guard", *_PROBLEMS],
        )

    @classmethod
    def execute(cls, model: Any, precision: str = "auto") -> io.NodeOutput:
        return io.NodeOutput(
            perform("NinodesTuneModel", "setup", model.load_device, _tune, model=model, precision=precision)
        )


class NinodesForecastSteps(Node):
    """Runs the model on some of the steps, and forecasts the others."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = (
            "How many times faster to sample. At 2 the model runs on half of the steps, and the others are forecast. "
            "1 gives the exact picture; higher is faster and further from it."
        )
        speed = io.Float.Input("speed", default=DEFAULT_SPEED, min=SPEEDS[0], max=SPEEDS[1], step=0.1, tooltip=tooltip)
        return node_schema(
            "ForecastSteps",
            "Forecast Steps (approximate)",
            "Samples several times faster by forecasting most steps. The picture is close to the full run's.",
            [_model_input(), speed],
            [io.Model.Output(tooltip="The model, for any sampler. It shares the original's weights.")],
            ["faster", "slow", "skip steps", "step cache", "teacache", "easycache", "speed up"],
        )

    @classmethod
    def execute(cls, model: Any, speed: float = DEFAULT_SPEED) -> io.NodeOutput:
        return io.NodeOutput(
            perform("NinodesForecastSteps", "setup", model.load_device, _forecast, model=model, speed=speed)
        )
