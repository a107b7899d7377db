"""Running the checks in another process, and in a new one after each crash. This one never touches the device."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from ..device.flags import without_miopen
from ..device.subprocess import PASSED, TrialVerdict, run_each
from ..errors import NinodesError
from ..hardware import Hardware
from ..kernels.launch import kernel_mode
from ..store import cache_dir, store_for
from ..text import printable, write_atomically
from .machine import anonymous, versions
from .markdown import as_markdown
from .origin import issue_form
from .rates import FORMAT, SelfTest, measured_rates
from .verdict import conclusion
from .worker import DEVICE, FAULTS, all_checks

FILE_NAME, STORE_KEY = "ninodes-selftest.md", "selftest"
Progress = Callable[[int, int, str], None]
"""Gets how many checks are done, how many there are, and the next one's name."""
_AS_COMFYUI = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
"""ComfyUI sets this. Without it, torch's attention on this chip holds all its scores in memory."""


def selftest(device: str, size: str, json_file: Path | None) -> int:
    """Print the results, and save them. Returns 1 if any result was wrong, or a check crashed."""
    print("Checking the device. This takes about two minutes on a GPU; leave it to itself meanwhile.", flush=True)
    report = run_checks(device, size, _show)
    print(f"\n\n{as_markdown(report)}", *report["verdict"], sep="\n")
    place = issue_form() or "the page that you installed ROCm Ninodes from"
    print(printable(f"To send this, paste the file {save(report, Path())} into an issue, at {place}"))
    if json_file is not None:
        write_atomically(json_file, json.dumps(report, indent=1).encode())
        print(printable(f"Wrote {json_file}"))
    return int(any(check["status"] in FAULTS for check in report["checks"].values()))


def run_checks(device: str, size: str, progress: Progress, checkpoint: Callable[[], None] = lambda: None) -> SelfTest:
    """`checkpoint` may raise to cancel. `doctor` finds what was measured in the device's store."""
    kernel_mode()
    started = time.monotonic()
    names = [check.name for check in all_checks()]

    def on_verdict(name: str, verdict: TrialVerdict) -> None:
        if name == DEVICE and verdict["status"] != PASSED:
            raise NinodesError(f"That device cannot be used: {verdict['reason']}")
        done = names.index(name) + 1
        progress(done, len(names), "".join(names[done : done + 1]))

    checks = run_each("selftest.worker", names, [device, size], _AS_COMFYUI, checkpoint, on_verdict)
    checkpoint()
    report = report_of(checks, device, time.monotonic() - started)
    hardware = Hardware(**{field.name: report["device"][field.name] for field in fields(Hardware)})
    with without_miopen(hardware):
        summary = {name: report[name] for name in ("date", "precision", "rates")}
        store_for(hardware).put(STORE_KEY, summary)
    return report


def report_of(checks: dict[str, TrialVerdict], device: str, seconds: float) -> SelfTest:
    """What the JSON file holds."""
    for check in checks.values():
        check |= {key: anonymous(check[key]) for key in ("reason", "off", "running") if check.get(key)}
    report: SelfTest = {"format": FORMAT, "date": time.strftime("%Y-%m-%d"), "versions": versions()}
    report |= {"asked for": device, "device": checks.pop(DEVICE), "seconds": seconds, "checks": checks}
    return report | {"rates": measured_rates(report)} | conclusion(report)


def save(report: SelfTest, folder: Path) -> Path:
    """The Markdown file, in that folder or, if it cannot be written, in the cache's."""
    try:
        write_atomically(path := folder.resolve() / FILE_NAME, as_markdown(report).encode())
    except OSError:
        write_atomically(path := cache_dir() / FILE_NAME, as_markdown(report).encode())
    return path


def _show(done: int, total: int, name: str) -> None:
    if sys.stdout.isatty():
        print(f"\r{done} of {total}: {name:<60}", end="", flush=True)
    elif done % 10 == 0:
        print(f"{done} of {total} checks are done.", flush=True)
