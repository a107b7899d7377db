"""The process that touches the device. Each verdict is on disk before the next check starts."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..flags import strict_math
from ..hardware import synchronize
from ..kernels.launch import trial_key, variants_for
from ..kernels.variants import VARIANTS
from ..store import store_for
from ..text import write_atomically
from . import layers, paths, timings
from .rig import Check, Rig, SkippedError, WrongError

PASSED, WRONG, FAILED, CRASHED, UNAVAILABLE, SKIPPED = "passed", "wrong", "failed", "crashed", "unavailable", "skipped"
FAULTS = (WRONG, FAILED, CRASHED)
DEVICE = "device"
Results = dict[str, dict[str, Any]]
"""By check: its "status", then a "reason" or what it has measured."""


def all_checks() -> list[Check]:
    """In the order in which they run."""
    return [
        Check(DEVICE, lambda rig: {**asdict(rig.hardware), "full_size": rig.full}),
        *paths.checks(),
        *timings.checks(),
        *layers.checks(),
    ]


def run_checks(rig: Rig, file: Path) -> None:
    """Run the checks that have no verdict in `file` yet. After an error on a GPU it returns, as that may stick."""
    results: Results = json.loads(file.read_bytes())
    for check in (each for each in all_checks() if each.name not in results):
        _record_trials(rig, results)
        results[check.name] = result = _verdict(check, rig)
        write_atomically(file, json.dumps(results).encode())
        if result["status"] in (FAILED, UNAVAILABLE) and not _is_alive(rig.device):
            return


def _verdict(check: Check, rig: Rig) -> dict[str, Any]:
    try:
        measured = check.run(rig) or {}
        synchronize(rig.device)
    except (SkippedError, WrongError) as error:
        return {"status": SKIPPED if isinstance(error, SkippedError) else WRONG, "reason": str(error)}
    except Exception as error:  # whatever a driver, a compiler or torch raises is this check's verdict
        refused = check.optional and _is_alive(rig.device)
        return {"status": UNAVAILABLE if refused else FAILED, "reason": f"{type(error).__name__}: {error}"[:300]}
    return {"status": PASSED, **measured}


def _is_alive(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).item())
    except (RuntimeError, AssertionError):
        return False


def _record_trials(rig: Rig, results: Results) -> None:
    """Tell the nodes how the kernels have done, in place of an earlier trial's verdict."""
    for precision in {each.dtype for each in VARIANTS}:
        statuses = {results.get(paths.kernel_check(each), {}).get("status") for each in variants_for(precision)}
        if None not in statuses and statuses != {SKIPPED}:
            verdict = statuses <= {PASSED, SKIPPED} or "one of them did not pass the selftest"
            if (store := store_for(rig.hardware)).get(trial_key(precision)) != verdict:
                store.put(trial_key(precision), verdict)


def main() -> None:
    """`FILE DEVICE SIZE`"""
    file, name, size = sys.argv[1:]
    device = torch.device(("cuda:0" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.enabled = not torch.version.hip  # as ComfyUI sets it on this chip
    with torch.inference_mode(), strict_math():
        run_checks(Rig(device, size), Path(file))
