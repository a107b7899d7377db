"""Which kernels run on a device, from what is known already. It compiles and tries nothing."""

from collections import Counter
from typing import NamedTuple

import torch

from ..hardware import Hardware
from ..store import store_for
from .launch import first_of, kernel_mode, known
from .operation import Variant
from .ops import VARIANTS
from .supplies import supplies_for
from .trial import earlier_failure, trial_key


class Standing(NamedTuple):
    """For `doctor`, `selftest` and the Report."""

    running: str
    """Such as "shipped", "compiled here, because ..." or "none, because ..."."""
    off: str | None = None
    """Why some or all of a GPU's kernels are off, with what to do."""


def why_off(hardware: Hardware, device: torch.device) -> str | None:
    """`Standing.off`."""
    return standing(hardware, device).off


def standing(hardware: Hardware, device: torch.device) -> Standing:
    """By this process's runs, and by the stored verdicts of earlier trials."""
    if hardware.kind != "cuda":
        return Standing("none, because they need a GPU")
    if kernel_mode() == "off":
        return Standing("none, because ROCM_NINODES_KERNELS is off", "ROCM_NINODES_KERNELS is off: unset it")
    kernels, store = known(hardware, device), store_for(hardware)
    left: dict[Variant, list[str]] = {each: [] for each in VARIANTS.values() if each not in kernels.off}
    counts, passed_over, tried = Counter[str](), [], False
    for supply in supplies_for(hardware.arch):
        missing = supply.lack() if left else None
        for variant in list(left):
            if (
                reason := missing
                or kernels.refused.get((supply, variant))
                or earlier_failure(variant, supply, hardware)
            ):
                left[variant].append(reason)
            else:
                counts[supply.name] += 1
                passed_over += left.pop(variant)
                tried |= store.get(trial_key(variant, supply)) is True
    reasons = [*kernels.off.values(), *(", and ".join(each) for each in left.values())]
    off = first_of(reasons) if reasons else None
    if not counts:
        return Standing(f"none, because {off}", off)
    whole = counts.total() == len(VARIANTS) and len(counts) == 1
    running = next(iter(counts)) if whole else " and ".join(f"{count} {name}" for name, count in counts.items())
    running += f", because {first_of(passed_over)}" if passed_over else ""
    return Standing(running if tried else f"{running}; not yet tried on this device", off)
