"""Whether a run can be forecast."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import comfy.model_sampling
from torch import Tensor

from ...rocm_ninodes.sampling.needs import Needs, RunInfo, needs_of, sampler_objection
from ...rocm_ninodes.sampling.schedule import Schedule
from ..host.changes import Changes, cfg_of
from ..host.foreign import is_foreign
from ..host.survey import Survey
from .smooth import evenly_spaced, rehearsed, smooth_name

ONE_OF_TWO = "Keep only one of the two"


class Eligibility:
    """For a guider whose conditions have been processed."""

    def __init__(self, guider: Any, sampler: Any, sigmas: Tensor, masked: bool, speed: float, survey: Survey) -> None:
        self._guider, self._sampler, self._masked, self._survey, self.speed = guider, sampler, masked, survey, speed
        sampling = guider.inner_model.model_sampling
        self.schedule = Schedule(
            sigmas.tolist(),
            isinstance(sampling, comfy.model_sampling.CONST),
            float(sampling.sigmas[len(sampling.sigmas) // 2]) if hasattr(sampling, "sigmas") else 1.0,
            getattr(type(sampling), "calculate_denoised", None) is comfy.model_sampling.EPS.calculate_denoised,
        )
        """It has the sampler's calls once there is no objection."""

    @cached_property
    def changes(self) -> Changes:
        """Of the prompts and the guidance."""
        return Changes(self._guider)

    @cached_property
    def run_info(self) -> RunInfo:
        """Only for a guider of ComfyUI's own."""
        changes = bool(self.changes.among(self.schedule.sigmas[:-1]))
        even = evenly_spaced(self.schedule.sigmas, self._guider.inner_model.model_sampling)
        return RunInfo(self.schedule, self.speed, cfg_of(self._guider), changes, even)

    @property
    def needs(self) -> Needs:
        """Of this run's sampler."""
        return needs_of(smooth_name(self._sampler), self.run_info)

    def objection(self) -> str | None:
        """All that the user can mend, so that following it is enough."""
        if reason := self._ruled_out():
            return reason
        reasons = [sampler_objection(smooth_name(self._sampler), self.run_info) or self._rehearse()]
        if self._survey.stock_cache:
            reasons.insert(0, f"another node skips steps already (EasyCache or LazyCache). {ONE_OF_TWO}")
        return ". Also, ".join(filter(None, reasons)) or None

    def _ruled_out(self) -> str | None:
        """With any sampler."""
        if self.speed == 1:
            return "speed is 1"
        if any(is_foreign(getattr(self._guider, name, None)) for name in ("predict_noise", "__call__")):
            return "the guider comes from another pack, and may change its guidance unseen"
        if self._survey.steers:
            return f"another pack's patch may change the guidance at any step, or skip steps itself. {ONE_OF_TWO}"
        if self._survey.ranged:
            return f"another node may act on only some of the steps, and does not say on which. {ONE_OF_TWO}"
        euler = needs_of("euler", self.run_info)
        if self.schedule.steps < euler.steps:
            least = f"at least {euler.calls} real steps, in a run of {euler.steps} or more"
            return f"a forecast{self.run_info.at_cfg} needs {least}"
        if not all(a > b >= 0 for a, b in pairwise(self.schedule.sigmas)):
            return "the noise level does not fall from each step to the next"
        if "denoise_mask_function" in self._guider.model_options and self._masked:
            return "the mask changes at every step"
        return None

    def _rehearse(self) -> str | None:
        """Learn the sampler's calls. Returns an objection if they are such that no forecast is safe."""
        schedule = replace(self.schedule, spacing_weight=self.needs.spacing_weight)
        try:
            self.schedule = schedule = rehearsed(schedule, self._sampler, self._guider)
        except (RuntimeError, ValueError, ArithmeticError, IndexError) as error:
            return f"this sampler fails on these noise levels ({error}). Use euler"
        leverages = map(schedule.leverage, range(len(schedule.calls)))
        if all(value and math.isfinite(value) for value in leverages) and all(
            call.sigma > 0 for call in schedule.calls
        ):
            return None
        return "this sampler cannot calculate with some of these noise levels. Use euler"
