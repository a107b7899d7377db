"""A workflow with forecast steps, beside the same workflow with as few plain steps."""

import copy
import math
from statistics import median
from typing import Any

from ..host.server import Workflow
from ..workflows.building import node
from ..workflows.twins import PREFIX, is_link

FORECAST, FEWER = "forecast", "fewer steps"
_SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom")
_STEP_COUNTS = ("steps", "start_at_step", "end_at_step")


def with_forecast(workflow: Workflow, speed: float) -> Workflow:
    """A copy with ROCm Forecast Steps before each sampler or guider. It is unchanged if it has neither."""
    result = copy.deepcopy(workflow)
    for key, each in workflow.items():
        kind, model = each["class_type"].removeprefix(PREFIX), each["inputs"].get("model")
        if is_link(model) and (kind in _SAMPLERS or kind.endswith("Guider")):
            result[f"forecast for {key}"] = node("NinodesForecastSteps", model=model, speed=speed)
            result[key]["inputs"]["model"] = [f"forecast for {key}", 0]
    return result


def with_fewer_steps(workflow: Workflow, speed: float) -> Workflow:
    """A copy with every count of steps divided by `speed`. It is unchanged if it lists its sigmas by hand."""
    result = copy.deepcopy(workflow)
    for each in result.values():
        for name in ("step",) if each["class_type"] == "SplitSigmas" else _STEP_COUNTS:
            count = each["inputs"].get(name)
            if is_link(count):  # as from a primitive node
                count = workflow.get(count[0], {}).get("inputs", {}).get("value")
            if isinstance(count, int) and count:
                each["inputs"][name] = max(1, math.floor(count / speed + 1e-6))
    return result


def captions(variants: dict[str, Any]) -> dict[str, str]:
    """By variant, in a case that forecasts: its whole time, and how near its pictures are to the full run's."""

    def caption(variant: dict[str, Any]) -> str:
        figures = [each["psnr"] for each in variant["nodes"].values() if each.get("psnr") is not None]
        return f"{median(variant['seconds']):.2f} s" + (f", PSNR {figures[-1]:.1f} dB" if figures else "")

    return {label: caption(each) for label, each in variants.items()} if FORECAST in variants else {}
