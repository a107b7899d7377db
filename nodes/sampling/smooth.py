"""The samplers that follow one smooth path, which a forecast can follow too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...rocm_ninodes.sampling.needs import MAGNIFYING
from ...rocm_ninodes.sampling.schedule import Denoise, Schedule
from ..host.foreign import is_foreign

_WITHOUT_ETA = ("euler_ancestral", "dpmpp_2m_sde", "dpmpp_2m_sde_gpu")
_ALWAYS = ("euler", "dpmpp_2m", "res_multistep", "unipc", "unipc_bh2", "heun", "dpm_2", "exp_heun_2_x0", *MAGNIFYING)
_UNEVEN = 1.2
"""Of the longest step over the shortest. It leaves room for a scheduler's rounding to whole timesteps."""


def smooth_name(sampler: Any) -> str | None:
    """The name of a sampler's function, if it is ComfyUI's and adds no fresh noise."""
    function, options = getattr(sampler, "sampler_function", None), getattr(sampler, "extra_options", {})
    if is_foreign(function) or options.get("s_churn"):
        return None
    name = getattr(function, "__name__", "").removeprefix("sample_")
    return name if name in _ALWAYS or (name in _WITHOUT_ETA and options.get("eta") == 0) else None


def evenly_spaced(sigmas: Sequence[float], sampling: Any) -> bool:
    """Whether these lie at equal distances among the model's own timesteps."""
    if not hasattr(sampling, "sigmas"):
        return False
    gaps = -torch.searchsorted(sampling.sigmas.float().cpu(), torch.tensor(sigmas, device="cpu")).diff()
    return bool(gaps.max() <= _UNEVEN * gaps.min() + 1)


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
