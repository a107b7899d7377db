"""Running the checks in another process, and in a new one after each crash. This one never touches the device."""

import json
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..apart import run_main
from ..capture.values import without_home
from ..errors import CrashError, NinodesError
from ..kernels.launch import kernel_mode
from ..text import write_atomically
from .verdict import as_text, conclusion
from .worker import CRASHED, DEVICE, FAULTS, PASSED, Results, all_checks

FORMAT = 1
CHECK_SECONDS = 300
"""A check that takes longer has hung."""
_MOST_CRASHES = 8


def selftest(device: str, size: str, json_file: Path | None) -> int:
    """Print the results and a verdict. Returns 1 if any result was wrong, or a check crashed."""
    kernel_mode()
    print("Checking the device. This takes about two minutes on a GPU; leave it to itself meanwhile.", flush=True)
    started = time.monotonic()
    results = run_apart(
        device, size, lambda name, result: print("." if result["status"] not in FAULTS else "!", end="", flush=True)
    )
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
    return int(any(each["status"] in FAULTS for each in results.values()))


def run_apart(device: str, size: str, on_result: Callable[[str, dict[str, Any]], None]) -> Results:
    """Every check's verdict. Raises NinodesError if the device cannot be used at all."""
    names, crashes = [check.name for check in all_checks()], 0
    results: Results = {}
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as folder:
        file, heard = Path(folder) / "results.json", time.monotonic()

        def listen() -> None:
            nonlocal heard
            for name, result in json.loads(file.read_bytes()).items():
                if name not in results:
                    results[name], heard = result, time.monotonic()
                    on_result(name, result)
            if time.monotonic() - heard > CHECK_SECONDS:
                raise CrashError(f"it did not end within {CHECK_SECONDS} s")

        while waiting := [name for name in names if name not in results]:
            if crashes == _MOST_CRASHES:
                results |= {name: {"status": CRASHED, "reason": "not tried, after so many crashes"} for name in waiting}
                break
            write_atomically(file, json.dumps(results).encode())
            try:
                run_main("selftest.worker", "its process", [str(file), device, size], {}, listen, float("inf"))
                listen()
            except NinodesError as error:
                heard, crashes = time.monotonic(), crashes + 1
                listen()
                if name := next((name for name in names if name not in results), None):
                    results[name] = {"status": CRASHED, "reason": str(error)}
                    on_result(name, results[name])
            if results[DEVICE]["status"] != PASSED:
                raise NinodesError(f"The device {device} cannot be used: {results[DEVICE]['reason']}")
    for result in results.values():
        result |= {"reason": without_home(result["reason"])} if "reason" in result else {}
    return results
