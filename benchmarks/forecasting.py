"""Forecast steps against fewer steps and EasyCache, on trained weights: `python -m benchmarks.forecasting [PART...]`.

The parts are "targets", "easycache", "flow" and "noise", in mean PSNR against the 20-step picture, and "sweep", on
synthetic models. Each prints a table, and is recorded in benchmarks/forecasting.json. The method was tuned on other
noise than is used here.
"""

import importlib
import json
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_ninodes.text import table
from tools import environment

from .forecast_sweep import sweep

FILE = Path(__file__).with_suffix(".json")
STEPS = 20
_FLOW = ("euler beta", "euler karras", "dpmpp_2m simple", "uni_pc simple", "res_multistep beta", "heun simple")
_NOISE = ("euler normal", "dpmpp_2m karras", "res_multistep exponential", "heun karras")
_THRESHOLDS = (0.1, 0.2, 0.4, 0.8, 1.5, 3.0)


class Result(NamedTuple):
    """Of one batch."""

    pictures: Tensor
    calls: int

    def psnr(self, full: "Result") -> float:
        """The mean over the pictures, in dB."""
        errors = (self.pictures.clamp(-1, 1) - full.pictures.clamp(-1, 1)).square().flatten(1).mean(1)
        return round(float((10 * torch.log10(4 / errors)).mean()), 1)


def _host() -> Any:
    sys.path.append(str(environment.ROOT / "tests" / "support"))
    return importlib.import_module("comfy_host")


class Bench:
    """The real nodes in this process, on one kind of model."""

    def __init__(self, flow: bool, pictures: int) -> None:
        self.host = _host()
        self.model, self._pictures = self.host.pack("nodes.probe.trained").trained_model(flow), pictures

    def sample(self, model: Any, steps: int = STEPS, sampler: str = "euler", scheduler: str = "simple") -> Result:
        """With stock's KSampler. Each picture of the batch has noise of its own."""
        denoiser, conds = self.model.model.diffusion_model, dict.fromkeys(("positive", "negative"), self.host.prompt(8))
        settings = {"seed": 0, "steps": steps, "cfg": 1.0, "sampler_name": sampler, "scheduler": scheduler}
        before, latent = denoiser.calls, {"samples": torch.zeros(self._pictures, 3, 32, 32)}
        result = self.host.call("KSampler", model=model, latent_image=latent, **conds, **settings)
        return Result(result["samples"], denoiser.calls - before)

    def compare(self, full: Result, speed: int, sampler: str = "euler", scheduler: str = "simple") -> dict[str, Any]:
        """A forecast, and as many plain steps as make the same number of calls."""
        ours = self.sample(
            self.host.call("NinodesForecastSteps", model=self.model, speed=speed), STEPS, sampler, scheduler
        )
        miss = self.host.pack("nodes.run.running").RECENT[-1].steps.miss
        fewer = self.sample(self.model, ours.calls // 2 + 1 if sampler == "heun" else ours.calls, sampler, scheduler)
        return {
            "speed": speed,
            "calls": ours.calls,
            "forecast": ours.psnr(full),
            "fewer steps": fewer.psnr(full),
            "miss": round(miss, 3),
        }


def targets() -> list[dict[str, Any]]:
    """Euler on the flow model, 16 pictures."""
    bench = Bench(True, 16)
    full = bench.sample(bench.model)
    return [bench.compare(full, speed) for speed in (2, 3, 4, 5, 6)]


def easycache() -> list[dict[str, Any]]:
    """The same pictures with EasyCache's best setting among those nearest in calls."""
    bench = Bench(True, 16)
    full = bench.sample(bench.model)
    settings = [
        {"reuse_threshold": setting, "start_percent": start, "end_percent": end}
        for setting, (start, end) in product(_THRESHOLDS, ((0.15, 0.95), (0.0, 1.0)))
    ]
    cached = [bench.sample(bench.host.call("EasyCache", model=bench.model, **setting)) for setting in settings]
    rows = []
    for calls in (10, 6, 5, 4, 3):
        nearest = min(cached, key=lambda trial: (abs(trial.calls - calls), -trial.psnr(full)))
        rows.append({"calls": calls, "EasyCache": nearest.psnr(full), "its calls": nearest.calls})
    return rows


def samplers(flow: bool) -> list[dict[str, Any]]:
    """One kind of model, 3 pictures."""
    rows, bench = [], Bench(flow, 3)
    for sampler, scheduler in map(str.split, _FLOW if flow else _NOISE):
        full, case = bench.sample(bench.model, STEPS, sampler, scheduler), {"sampler": sampler, "scheduler": scheduler}
        rows += [case | bench.compare(full, speed, sampler, scheduler) for speed in (2, 5)]
        print(*rows[-2:], sep="\n", file=sys.stderr)
    return rows


def main() -> None:
    """Run the named parts, or all."""
    parts: dict[str, Callable[[], list[dict[str, Any]]]] = {
        "targets": targets,
        "easycache": easycache,
        "sweep": lambda: sweep(_host()),
        "flow": partial(samplers, True),
        "noise": partial(samplers, False),
    }
    for name in sys.argv[1:] or parts:
        with torch.inference_mode():
            rows = parts[name]()
        print(table(list(rows[0]), [list(map(str, row.values())) for row in rows]))
        record = {"format": 1, **(json.loads(FILE.read_bytes()) if FILE.exists() else {}), name: rows}
        FILE.write_text(json.dumps(record).replace("}, {", "},\n{") + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
