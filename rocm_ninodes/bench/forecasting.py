"""A workflow with forecast steps, beside the same workflow with as few plain steps."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import median
from typing import Any

from ..commands.server import Server, Workflow
from ..records.outcome import OURS, STOCK
from ..workflows.building import node
from ..workflows.twins import PREFIX, is_link
from .case import Case, CaseVariant
from .runner import run_once

FORECAST, FEWER = "forecast", "fewer steps"
_SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom")
_STEP_COUNTS = ("steps", "start_at_step", "end_at_step")


def with_forecast(workflow: Workflow, speed: float) -> Workflow:
    """A copy with ROCm Forecast Steps before each sampler or guider. It is unchanged if it has neither."""
    result = copy.deepcopy(workflow)
    for key, entry in workflow.items():
        kind, model = entry["class_type"].removeprefix(PREFIX), entry["inputs"].get("model")
        if is_link(model) and (kind in _SAMPLERS or kind.endswith("Guider")):
            result[f"forecast for {key}"] = node("NinodesForecastSteps", model=model, speed=speed)
            result[key]["inputs"]["model"] = [f"forecast for {key}", 0]
    return result


def with_fewer_steps(workflow: Workflow, speed: float) -> Workflow:
    """A copy with every count of steps divided by `speed`. It is unchanged if it lists its sigmas by hand."""
    result = copy.deepcopy(workflow)
    for entry in result.values():
        for name in ("step",) if entry["class_type"] == "SplitSigmas" else _STEP_COUNTS:
            count = entry["inputs"].get(name)
            if is_link(count):  # as from a primitive node
                count = workflow.get(count[0], {}).get("inputs", {}).get("value")
            if isinstance(count, int) and count:
                entry["inputs"][name] = max(1, math.floor(count / speed + 1e-6))
    return result


def forecasting(server: Server, case: Case, speed: float) -> Case:
    """A case as the full run, the forecast one, and one with as many plain steps as a trial of that really takes.

    One that does not sample stays as it is.
    """
    ours = case.variants[OURS].workflow
    if (forecast := with_forecast(ours, speed)) == ours:
        return case
    variants = {STOCK: case.variants[STOCK], FORECAST: CaseVariant(forecast)}
    real, steps = _steps(probed.record for probed in run_once(server, forecast, case.measured)[0].values())
    if real and real < steps and (fewer := with_fewer_steps(ours, steps / real)) != ours:
        variants[FEWER] = CaseVariant(fewer, comparable=False)
    return replace(case, title=f"{case.title}, forecast at speed {speed:g}", variants=variants, counted=False)


def _steps(nodes: Iterable[Mapping[str, Any]]) -> tuple[int, int]:
    """The real steps of these nodes, and all their steps."""
    counts = [node.get("steps", (0, 0)) for node in nodes]
    return round(sum(real for real, _ in counts)), round(sum(steps for _, steps in counts))


def captions(variants: dict[str, Any]) -> dict[str, str]:
    """By variant, in a case that forecasts: its steps and time, and how near its pictures are to the full run's."""

    def caption(variant: dict[str, Any]) -> str:
        figures = [node["psnr"] for node in variant["nodes"].values() if node.get("psnr") is not None]
        real, steps = _steps(variant["nodes"].values())
        parts = [f"{real} real steps of {steps}" if real < steps else f"{steps} steps"] if steps else []
        parts.append(f"{median(variant['seconds']):.2f} s for the whole workflow")
        return ", ".join([*parts, *(f"PSNR {psnr:.1f} dB" for psnr in figures[-1:])])

    return {label: caption(variant) for label, variant in variants.items()} if FORECAST in variants else {}
