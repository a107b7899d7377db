"""The rules that the nodes apply on a device. RULES.md gives the reasons."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .errors import NinodesError
from .hardware import Hardware
from .log import GB, size_text
from .records.journal import decision

PROFILES = ("auto", "gfx1151", "generic")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("auto", *DTYPES)
MIXED = "mixed"
"""fp16 operands, fp32 sums and an fp32 residual stream. Only the engine computes in it."""
VAE_PRECISIONS = (*PRECISIONS, MIXED)
AUTO_TILES = (1024, 896, 768)
ATTENTION_MARGIN = 1.5
MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Policy:
    """The rules in force for one run of one node."""

    profile: str
    """"gfx1151" or "generic"."""
    budget: int
    """The bytes that the run may allocate on the device."""
    output_budget: int
    """The bytes that its result may take in system memory."""
    shared: bool
    """Whether both budgets are one pool."""

    @property
    def tuned(self) -> bool:
        """Whether the gfx1151 rules replace ComfyUI's dtypes, math flags and estimates."""
        return self.profile == "gfx1151"

    @property
    def attention_margin(self) -> float:
        """The factor on memory estimates for attention."""
        return ATTENTION_MARGIN if self.tuned else 1.0

    def room(self, output_bytes: int) -> int:
        """The bytes left on the device beside a result of this size. Raises if the result itself cannot fit."""
        if output_bytes > self.output_budget:
            raise NinodesError(
                f"The result alone takes {size_text(output_bytes)}, and the memory budget is "
                f"{size_text(self.output_budget)}. Use a smaller size, batch or frame count, close other programs, "
                "or raise ROCM_NINODES_MEMORY_GB."
            )
        return self.budget - output_bytes if self.shared else self.budget

    def vae_dtype(self, precision: str, host_dtype: torch.dtype) -> torch.dtype:
        """The dtype of the activations in a VAE that the engine runs."""
        return requested_vae_dtype(precision) or (torch.float32 if self.tuned else host_dtype)


def policy_for(hardware: Hardware, environ: Mapping[str, str] = os.environ) -> Policy:
    """The policy for a device, after ROCM_NINODES_PROFILE and ROCM_NINODES_MEMORY_GB."""
    return choose_policy(hardware, environ.get("ROCM_NINODES_PROFILE", ""), environ.get("ROCM_NINODES_MEMORY_GB", ""))


@decision("policy", lambda policy: (policy.profile, policy.budget, policy.output_budget))
def choose_policy(hardware: Hardware, profile: str, memory_gb: str) -> Policy:
    """The policy for a device and the texts of the two environment variables, which may be empty."""
    profile = profile.strip().lower() or "auto"
    if profile not in PROFILES:
        raise NinodesError(f"ROCM_NINODES_PROFILE is {profile!r}. Set it to one of {', '.join(PROFILES)}, or unset it.")
    if profile == "auto":
        profile = "gfx1151" if hardware.arch == "gfx1151" else "generic"

    budget, output_budget = int(MEMORY_SHARE * hardware.available), int(MEMORY_SHARE * hardware.host_available)
    if memory_gb.strip():
        budget = parse_gigabytes("ROCM_NINODES_MEMORY_GB", memory_gb)
        if hardware.shares_host_memory:
            output_budget = budget
    return Policy(profile, budget, output_budget, hardware.shares_host_memory)


def parse_gigabytes(variable: str, text: str, *, zero: bool = False) -> int:
    """The bytes that an environment variable's text stands for, which may be none only with `zero`."""
    try:
        count = float(text) * GB
    except ValueError:
        count = math.nan
    if not (0 < count < math.inf or (zero and count == 0)):
        raise NinodesError(f"{variable} is {text.strip()!r}. Set it to a positive number such as 24, or unset it.")
    return int(count)


def requested_dtype(precision: str) -> torch.dtype | None:
    """The dtype that a `precision` input asks for, or None for "auto"."""
    if precision not in PRECISIONS:
        raise NinodesError(f"precision is {precision!r}. Choose one of {', '.join(PRECISIONS)}.")
    return DTYPES.get(precision)


def requested_vae_dtype(precision: str) -> torch.dtype | None:
    """As `requested_dtype`, for a VAE. That may be `mixed`, whose weights and activations are fp32."""
    if precision not in VAE_PRECISIONS:
        raise NinodesError(f"precision is {precision!r}. Choose one of {', '.join(VAE_PRECISIONS)}.")
    return torch.float32 if precision == MIXED else DTYPES.get(precision)


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as the `precision` input spells it."""
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype).removeprefix("torch."))
