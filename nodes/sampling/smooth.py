"""The samplers that follow one smooth path, which a forecast can follow too, and what each needs of a run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...rocm_ninodes.sampling.schedule import Denoise, Schedule

_FIRST_ORDER = ("euler", "euler_ancestral")
_MAGNIFYING = ("lms", "ipndm", "ipndm_v", "gradient_estimation")
_ONLY_ON_FLOWS = {"unipc": "uni_pc", "unipc_bh2": "uni_pc_bh2"}
_WITHOUT_ETA = ("euler_ancestral", "dpmpp_2m_sde", "dpmpp_2m_sde_gpu")
_ALWAYS = (
    *("euler", "dpmpp_2m", "deis", "res_multistep", "unipc", "unipc_bh2"),
    *("heun", "dpm_2", "exp_heun_2_x0", *_MAGNIFYING),
)
_ADVISED = {"euler": "euler", "dpmpp_2m": "dpmpp_2m", "res_multistep": "res_multistep", "unipc": "uni_pc"}
"""By the function's name, the one that a user chooses."""


@dataclass(frozen=True)
class Needs:
    """With less than this, as many plain steps may come closer to the full run than a forecast does."""

    calls: int
    """Real ones."""
    steps: int
    speed: float
    per_change: int
    """Further real calls for what is left of a run after each change of prompt or guidance."""


def smooth_name(sampler: Any) -> str | None:
    """The name of a sampler's function, if it is ComfyUI's and adds no fresh noise."""
    function, options = getattr(sampler, "sampler_function", None), getattr(sampler, "extra_options", {})
    if not str(getattr(function, "__module__", "")).startswith("comfy.") or options.get("s_churn"):
        return None
    name = getattr(function, "__name__", "").removeprefix("sample_")
    return name if name in _ALWAYS or (name in _WITHOUT_ETA and options.get("eta") == 0) else None


def needs_of(name: str | None, schedule: Schedule) -> Needs:
    """Of a sampler, by its `smooth_name`. docs/forecasting.md has the sweep that holds them."""
    if name in _FIRST_ORDER:
        return Needs(calls=3, steps=4, speed=1.0, per_change=2)
    # One of higher order extends earlier steps in a curve by itself, so it loses less by taking fewer.
    return Needs(calls=6 if schedule.flow else 8, steps=15, speed=2.0, per_change=0)


def sampler_objection(name: str | None, schedule: Schedule, speed: float) -> str | None:
    """Why this sampler is not forecast on this run, and which would be."""
    if problem := _problem(name, schedule, speed):
        *others, last = (shown for each, shown in _ADVISED.items() if not _problem(each, schedule, speed))
        return f"{problem}. Use {', '.join(others)} or {last}" if others else f"{problem}. Use {last}"
    return None


def _problem(name: str | None, schedule: Schedule, speed: float) -> str | None:
    if name is None:
        return "this sampler adds fresh noise at each step, or is not one that a forecast can follow"
    if name in _MAGNIFYING:
        return "this sampler magnifies the errors of a forecast, and may do better on fewer steps"
    if name in _ONLY_ON_FLOWS and not schedule.flow:
        return f"with this kind of model, {_ONLY_ON_FLOWS[name]} does better on fewer steps than on forecasts"
    needs = needs_of(name, schedule)
    if schedule.steps < needs.steps:
        return f"on a run of under {needs.steps} steps, this sampler does as well on fewer steps as on forecasts"
    if speed < needs.speed:
        return f"below speed {needs.speed:g}, this sampler does as well on fewer steps as on forecasts"
    return None


def rehearsed(schedule: Schedule, sampler: Any, guider: Any) -> Schedule:
    """With the calls that this sampler will make. The model does not run."""

    def sample(denoise: Denoise, x: Tensor) -> Tensor:
        def model(x: Tensor, sigma: Tensor, **others: Any) -> Tensor:
            return denoise(x, float(sigma.flatten()[0]))

        vars(model)["inner_model"] = guider  # where samplers look up the kind of model
        sigmas, quiet = torch.tensor(schedule.sigmas, device="cpu"), {"callback": None, "disable": True}
        with torch.random.fork_rng(devices=[]):
            result: Tensor = sampler.sampler_function(
                model, x, sigmas, extra_args={"seed": 0}, **quiet, **sampler.extra_options
            )
        return result

    return schedule.rehearsed(sample)
