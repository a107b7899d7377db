"""Running the checks in another process, and in a new one after each crash. This one never touches the device."""

import json
import platform
import time
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..capture.values import without_home
from ..device.subprocess import PASSED, Verdict, run_each
from ..errors import NinodesError
from ..kernels.launch import kernel_mode
from ..text import write_atomically
from .verdict import as_text, conclusion
from .worker import DEVICE, FAULTS, all_checks

FORMAT = 1
_AS_COMFYUI = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
"""ComfyUI sets this. Without it, torch's attention on this chip holds all its scores in memory."""


def selftest(device: str, size: str, json_file: Path | None) -> int:
    """Print the results and a verdict. Returns 1 if any result was wrong, or a check crashed."""
    kernel_mode()
    print("Checking the device. This takes about two minutes on a GPU; leave it to itself meanwhile.", flush=True)
    started = time.monotonic()
    results = run_each(
        "selftest.worker", [check.name for check in all_checks()], [device, size], _AS_COMFYUI, on_verdict=_show
    )
    for result in results.values():
        result |= {key: without_home(result[key]) for key in ("reason", "off", "running") if result.get(key)}
    versions = {"pack": __version__, "torch": torch.__version__, "rocm": torch.version.hip or ""}
    report: dict[str, Any] = {
        "format": FORMAT,
        "versions": {**versions, "python": platform.python_version(), "system": platform.system()},
        "device": results.pop(DEVICE),
        "seconds": time.monotonic() - started,
        "checks": results,
    }
    report |= conclusion(report)
    print(f"\n\n{as_text(report)}")
    if json_file is not None:
        write_atomically(json_file, json.dumps(report, indent=1).encode())
        print(f"Wrote {json_file}")
    return int(any(result["status"] in FAULTS for result in results.values()))


def _show(name: str, verdict: Verdict) -> None:
    if name == DEVICE and verdict["status"] != PASSED:
        raise NinodesError(f"That device cannot be used: {verdict['reason']}")
    print("!" if verdict["status"] in FAULTS else ".", end="", flush=True)
