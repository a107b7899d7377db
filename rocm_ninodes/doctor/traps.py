"""The known traps of gfx1151, each with its source. None of this was measured by us."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..device.rates import Rates
from ..hardware import override_warning

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Trap:
    """Advice, and the machines that it is for."""

    applies: Callable[[Facts], bool]
    advice: str
    source: str
    step: bool = True
    """Whether it is something to change, and not only to know."""


def _strix(facts: Facts) -> bool:
    return bool(facts["device"]["arch"] == "gfx1151")


def _rocm_before(facts: Facts, *version: int) -> bool:
    found = tuple(map(int, re.findall(r"\d+", facts["versions"]["rocm"])))
    return bool(found) and found < version


def _fp32_rate(facts: Facts) -> float:
    """As the self-test has measured it, or 0."""
    return float((facts.get("selftest") or {"rates": {}})["rates"].get("fp32", 0))


TRAPS = (
    Trap(
        lambda facts: facts["device"]["kind"] == "cpu" and not facts["versions"]["rocm"],
        "This torch has no ROCm, and sees no GPU. On a Strix Halo, install a ROCm build of torch in ComfyUI's Python.",
        "torch.version.hip is not set",
    ),
    Trap(
        lambda facts: facts["device"]["kind"] == "cpu" and bool(facts["versions"]["rocm"]),
        "This torch has ROCm but runs on the CPU. Check the driver, and on Linux that you are in the render group.",
        "torch.version.hip is set, and the device is the CPU",
    ),
    Trap(
        lambda facts: _strix(facts) and facts["policy"]["profile"] != "gfx1151",
        "ROCM_NINODES_PROFILE turns the gfx1151 policy off on a gfx1151. Unset it unless you are comparing.",
        "RULES.md",
    ),
    Trap(
        lambda facts: override_warning(facts["environment"]) is not None and not _strix(facts),
        "HSA_OVERRIDE_GFX_VERSION hides which GPU this is, so a gfx1151 gets neither its rules nor the kernels that "
        "come with the pack. On a Strix Halo, unset it.",
        "RULES.md",
    ),
    Trap(
        lambda facts: _strix(facts) and _rocm_before(facts, 7) and not _fp32_rate(facts),
        "Owners report far slower fp32 products on ROCm 6 than on ROCm 7. Update, or decode with precision mixed.",
        "github.com/ROCm/legacy-rocm-build issues 4499, 4566 and 5807",
    ),
    Trap(
        lambda facts: (
            _strix(facts) and _rocm_before(facts, 7, 12) and not (_rocm_before(facts, 7) or _fp32_rate(facts))
        ),
        "Before ROCm 7.12, owners report fp32 products in hipBLASLt at only 0.8 to 1.4 TFLOPS. Our VAE nodes race it "
        "against rocBLAS, but other fp32 work may be slow. "
        "`python -m rocm_ninodes selftest` measures both. Update if you can.",
        "github.com/ROCm/rocm-libraries pull request 5946, github.com/ROCm/legacy-rocm-build issue 5643",
    ),
    Trap(
        lambda facts: _strix(facts) and 0 < _fp32_rate(facts) < Rates.fp32 * 2 / 3,
        "The self-test found fp32 products much slower than the 3 TFLOPS that other owners report. Before ROCm 7.12 "
        "that is a known fault: update if you can.",
        "the last selftest, and github.com/ROCm/rocm-libraries pull request 5946",
    ),
    Trap(
        lambda facts: _strix(facts) and facts["environment"].get("COMFYUI_ENABLE_MIOPEN") == "1",
        "MIOpen is on. Owners report first decodes of many minutes with it, and failures. Unset COMFYUI_ENABLE_MIOPEN.",
        "github.com/ROCm/TheRock issue 2591, github.com/ROCm/MIOpen issue 3964",
    ),
    Trap(
        lambda facts: facts["device"]["device_free"] > facts["device"]["device_total"],
        "The driver reports more free memory than there is. If decodes swap, set ROCM_NINODES_MEMORY_GB.",
        "github.com/ROCm/legacy-rocm-build issue 6004",
    ),
    Trap(
        lambda facts: _strix(facts) and not facts["device"]["shares_host_memory"],
        "The GPU has a BIOS carve-out. Pictures and offloaded models live in the rest, so leave the system enough.",
        "RULES.md",
        step=False,
    ),
    Trap(
        lambda facts: _strix(facts) and facts["versions"]["system"] == "Windows",
        "Windows spills GPU memory without an error. If a run suddenly crawls, set ROCM_NINODES_MEMORY_GB lower.",
        "github.com/ROCm/rocm-systems pull request 5596",
        step=False,
    ),
    Trap(
        _strix,
        "Torch's own attention has returned wrong values at a VAE's head size on ROCm. Our decode and encode avoid it.",
        "github.com/pytorch/pytorch issue 189849",
        step=False,
    ),
    Trap(
        lambda facts: bool(facts["dynamic_vram"]),
        "DynamicVRAM is on, so our loaders check files and then use stock's reader. --disable-dynamic-vram gives ours.",
        "docs/nodes.md",
        step=False,
    ),
)
