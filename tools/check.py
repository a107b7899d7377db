"""Run ruff, mypy and every test, on both ComfyUI versions.

Extra arguments go to pytest, which then runs alone: on the simulated gfx1151, if the first is --simulated.
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import environment
from .environment import HOSTS, NEWEST, ROOT, WORK

MIN_COVERAGE = 90
SIMULATION = {"PYTHONPATH": str(ROOT / "tests" / "support" / "gpu_site"), "SIMULATED_REFERENCES": "1"}
ON_THE_GPU = ["tests/simulated", "tests/unit", "-m", "gpu"]
COUNTS = "tests/simulated/test_counts.py"
"""These are nearly all Python, which measuring coverage slows."""
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
"""Without them, in a virtual machine, a large new tensor's page faults take four times as long as its arithmetic."""
STANDALONE = ("unit", "replay", "packaging", "released")
Step = tuple[str, list[str], dict[str, str]]


def main() -> int:
    """Set up what is missing, then run two steps at a time."""
    python, own = str(environment.python(development=True)), os.environ.get("COMFYUI_PATH")
    hosts = {"your own": own} if own else {version: str(environment.host(version)) for version in HOSTS}
    newest, pytest = {"COMFYUI_PATH": own or hosts[NEWEST]}, [python, "-m", "pytest", "-q"]
    if arguments := sys.argv[1:]:
        if arguments[0] == "--simulated":
            arguments, newest = arguments[1:] or ON_THE_GPU, {**newest, **SIMULATION}
        return subprocess.call([*pytest, *arguments], cwd=ROOT, env={**os.environ, **newest})
    can_simulate = subprocess.call([python, "-c", "import sys, torch; sys.exit(not torch.version.cuda)"]) == 0
    if not can_simulate and not os.environ.get("CI"):
        print("The simulated gfx1151 needs torch's CUDA build, so its tests are left out.")

    def covered(name: str, tests: list[str], settings: dict[str, str]) -> Step:
        data = str(Path(scratch) / f".coverage.{uuid.uuid4().hex}")
        return name, [*pytest, "--cov", "--cov-report=", *tests], {**settings, "COVERAGE_FILE": data}

    def plain(name: str, tests: list[str], settings: dict[str, str]) -> Step:
        return name, [*pytest, *tests], settings

    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        seeded = "import places as p; from rocm_ninodes.commands.server import Host;"
        seeded += "Host(p.COMFYUI).write_seeded(p.MODELS, p.SEEDED)"
        first: list[Step] = [
            ("ruff", [python, "-m", "ruff", "check", "."], {}),
            ("ruff format", [python, "-m", "ruff", "format", "--check", "."], {}),
            ("seeded models", [python, "-c", seeded], {**newest, "PYTHONPATH": str(ROOT / "tests" / "support")}),
        ]
        simulated = [
            covered("tests on the simulated gfx1151", [*ON_THE_GPU, "--ignore", COUNTS], {**newest, **SIMULATION}),
            plain("full-size counts on the simulated gfx1151", [COUNTS], {**newest, **SIMULATION}),
        ]
        in_hosts = [
            (covered if path == newest["COMFYUI_PATH"] else plain)(
                f"tests in ComfyUI {name}", ["tests/comfyui"], {"COMFYUI_PATH": path}
            )
            for name, path in hosts.items()
        ]
        if not can_simulate and "CI" not in os.environ:
            simulated = []
        second = [  # the longest first
            in_hosts[0],
            covered("tests of the commands and the UI", ["tests/commands"], newest),
            covered("tests of the engine and the tree", [f"tests/{name}" for name in STANDALONE], newest),
            *simulated[:1],
            *in_hosts[1:],
            *simulated[1:],
            ("mypy", [python, "-m", "tools.typecheck"], {}),
            ("replay in a venv without ComfyUI", [python, "-m", "tools.bare_replay", scratch], {}),
        ]
        data = {"COVERAGE_FILE": str(Path(scratch) / ".coverage")}
        report = [python, "-m", "coverage", "report", "--skip-covered", f"--fail-under={MIN_COVERAGE}"]
        last: list[list[Step]] = [
            [("combining coverage", [python, "-m", "coverage", "combine", "-q"], data)],
            [("coverage", report, data)],
        ]
        with ThreadPoolExecutor(2) as pool:
            failed = [name for steps in (first, second, *last) for name in pool.map(_run, steps) if name]
    print(f"FAILED: {', '.join(failed)}" if failed else "All checks passed.")
    return int(bool(failed))


def _run(step: Step) -> str | None:
    """The step's name if it failed."""
    name, command, settings = step
    threads = str(max(1, (os.cpu_count() or 2) // 2))
    variables = {**os.environ, "OMP_NUM_THREADS": threads, "PYTHONUTF8": "1", **HUGE_PAGES, **settings}
    started = time.monotonic()
    result = subprocess.run(
        command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    output = result.stdout.decode("ascii", errors="backslashreplace").rstrip()
    print(f"--- {name} ({time.monotonic() - started:.0f} s)\n{output}", flush=True)
    return name if result.returncode else None


if __name__ == "__main__":
    sys.exit(main())
