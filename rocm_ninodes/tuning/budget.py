"""Whether a race can pay for itself. It goes by counts and not by a clock, so that equal runs choose alike."""

import torch

_SHARE = 0.05
"""Of the work that a race is for."""
_FREE_ON_A_CPU, _FREE_ON_A_GPU = 5e9, 2e12
"""In floating-point operations: under a tenth of a second, so that all such races of a run stay under one."""


def can_pay(race_flops: float, work_flops: float, device: torch.device) -> bool:
    """Whether a race of this cost may be run for the sake of that much work."""
    return race_flops <= max(_SHARE * work_flops, _FREE_ON_A_CPU if device.type == "cpu" else _FREE_ON_A_GPU)
