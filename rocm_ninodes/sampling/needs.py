"""What a forecast needs of a sampler and a run, if it is to come closer to the full run than fewer steps do."""

import math
from dataclasses import dataclass

from .schedule import Schedule

_STRONG_CFG, _MOST_CFG = 4, 8
"""Above the first, a forecast needs more of a run. Above the second, it needs a sampler of first order."""
_SHIFTED = 0.66
"""The middle sigma of a flow with a shift of 2."""
_SHORT = 6
"""A run of fewer steps is forecast only if they are even. On others, no choice of real steps always wins."""
_FIRST_ORDER = ("euler", "euler_ancestral")
MAGNIFYING = ("deis", "lms", "ipndm", "ipndm_v", "gradient_estimation")
_ONLY_ON_FLOWS = {"unipc": "uni_pc", "unipc_bh2": "uni_pc_bh2"}
_ADVISED = {"euler": "euler", "dpmpp_2m": "dpmpp_2m", "res_multistep": "res_multistep", "unipc": "uni_pc"}
"""By the function's name, the one that a user chooses."""


@dataclass(frozen=True)
class RunInfo:
    """What is known of a run before it starts, whatever its sampler."""

    schedule: Schedule
    speed: float
    cfg: float
    changes: bool
    """Whether a prompt, a ControlNet or a patch starts or ends within it."""
    even: bool
    """Whether its steps are of one length in the model's own timesteps, as the simple scheduler's are."""

    @property
    def at_cfg(self) -> str:
        """For a sentence about a need that guidance may have raised."""
        return f" at cfg {self.cfg:g}" if self.cfg > 1 else ""


@dataclass(frozen=True)
class Needs:
    """With less than this, as many plain steps may come closer to the full run than a forecast does."""

    calls: int
    """Real ones."""
    steps: int
    speed: float
    per_change: int
    """Further real calls for each change of prompt or guidance."""
    spacing_weight: float
    """For `Schedule.spacing_weight`."""


def needs_of(name: str | None, run_info: RunInfo) -> Needs:
    """Of a sampler, by its function's name. docs/forecasting.md has the sweep that holds them."""
    # The stronger the guidance, the more sharply the path bends, and the more steps it takes to be smooth at all.
    guidance, strong = math.ceil(run_info.cfg), run_info.cfg > _STRONG_CFG
    calls, steps = (3, 4) if guidance <= 1 else (max(guidance + 1, 4), max(2 * guidance + 2, 20 if strong else 8))
    if name in _FIRST_ORDER:
        return Needs(calls, steps, speed=1.0, per_change=2, spacing_weight=0.0)
    # One of higher order extends earlier steps in a curve by itself, so it loses less by taking fewer, and least
    # where its sigmas lie close.
    least, shortest = (6, 15) if run_info.schedule.flow else (8, 20)
    return Needs(
        max(calls, least + 2 if strong else least), max(steps, shortest), speed=2.0, per_change=0, spacing_weight=0.45
    )


def sampler_objection(name: str | None, run_info: RunInfo) -> str | None:
    """Why this sampler is not forecast on this run, and which would be. The run has the steps that euler needs."""
    if run_info.schedule.steps < _SHORT and not run_info.even:
        problem = f"on an uneven run of under {_SHORT} steps, fewer steps may do as well as forecasts"
        return f"{problem}. Use euler with the simple scheduler"
    if found := problem_with(name, run_info):
        *others, last = (shown for sampler, shown in _ADVISED.items() if not problem_with(sampler, run_info))
        return f"{found}. Use {', '.join(others)} or {last}" if others else f"{found}. Use {last}"
    return None


def problem_with(name: str | None, run_info: RunInfo) -> str | None:
    """Of a sampler on this run. None names one that follows no smooth path."""
    if name is None:
        return "this sampler adds fresh noise at each step, or is not one that a forecast can follow"
    if name in MAGNIFYING:
        return "this sampler magnifies the errors of a forecast, and may do better on fewer steps"
    schedule = run_info.schedule
    if name in _ONLY_ON_FLOWS and not schedule.flow:
        return f"with this kind of model, {_ONLY_ON_FLOWS[name]} does better on fewer steps than on forecasts"
    needs, no_gain = needs_of(name, run_info), "this sampler may do as well on fewer steps as on forecasts"
    if schedule.steps < needs.steps:
        return f"on a run of under {needs.steps} steps, {no_gain}"
    if run_info.speed < needs.speed:
        return f"below speed {needs.speed:g}, {no_gain}"
    strained = run_info.cfg > _STRONG_CFG and name not in _FIRST_ORDER
    if schedule.flow and schedule.middle < _SHIFTED and (strained or name in _ONLY_ON_FLOWS):
        return f"with a shift under 2{run_info.at_cfg if strained else ''}, {no_gain}"
    if strained and run_info.cfg > _MOST_CFG:
        return f"above cfg {_MOST_CFG}, {no_gain}"
    if strained and run_info.changes:
        return f"where the prompt or guidance changes in a run{run_info.at_cfg}, {no_gain}"
    return None
