"""Jobs in a child process, so that a crash, a GPU fault or a hang ends only the job that caused it.

The parent calls `run_each`, and the child's `main` calls `work_through`. The child appends its answers to a file.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import CrashError, NinodesError
from ..layout import ENGINE

TrialVerdict = dict[str, Any]
"""A "status", and then a "reason" or what the job has measured."""
PASSED, WRONG, FAILED, CRASHED, SKIPPED = "passed", "wrong", "failed", "crashed", "skipped"
JOB_SECONDS = 300.0
"""A job that takes longer has hung."""
EXIT_SECONDS = 5.0
_MOST_CRASHES = 8
_ORDER, _ANSWERS = "order.json", "answers.jsonl"
_INTERRUPTED = (-1, -2, -9, -15, 0xC000013A)
"""SIGHUP, SIGINT, SIGKILL, SIGTERM, and Ctrl+C on Windows. They come from outside, and say nothing of a job."""


def run_each(
    module: str,
    jobs: Sequence[str],
    arguments: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
    checkpoint: Callable[[], None] = lambda: None,
    on_verdict: Callable[[str, TrialVerdict], None] = lambda job, verdict: None,
) -> dict[str, TrialVerdict]:
    """Each job's verdict from `main` of a module of the engine. After a crash, a new child goes on with the next.

    Raises InterruptedError if a child is stopped from outside. What `checkpoint` or `on_verdict` raises ends
    the child and comes through, with no verdict on the job in hand.
    """
    verdicts: dict[str, TrialVerdict] = {}
    crashes = 0

    def hear(found: Mapping[str, TrialVerdict]) -> None:
        for job in [job for job in found if job not in verdicts]:
            verdicts[job] = found[job]
            on_verdict(job, found[job])

    while waiting := [job for job in jobs if job not in verdicts]:
        if crashes == _MOST_CRASHES:
            hear({job: {"status": FAILED, "reason": "not tried, after so many crashes"} for job in waiting})
            break
        with tempfile.TemporaryDirectory(prefix="rocm-ninodes-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / _ORDER).write_text(json.dumps([waiting, verdicts]), encoding="ascii")
            (folder / _ANSWERS).touch()
            if error := _run_child(module, folder, arguments, settings or {}, checkpoint, waiting, hear):
                failure = {"status": CRASHED if isinstance(error, CrashError) else FAILED, "reason": str(error)}
                started = _answers(folder)
                crashes += 1
                hear({job: dict(failure) for job in started or waiting})  # one that cannot start fails them all
    return verdicts


def work_through(
    judge: Callable[[str, Mapping[str, TrialVerdict]], TrialVerdict], is_sound: Callable[[], bool]
) -> None:
    """In the child. `judge` gets a job and the verdicts so far. An error may stick, so it stops unless `is_sound`."""
    folder = Path(sys.argv[1])
    jobs, verdicts = json.loads((folder / _ORDER).read_bytes())
    with (folder / _ANSWERS).open("a", encoding="ascii") as answers:
        for job in jobs:
            print(json.dumps([job, None]), file=answers, flush=True)
            verdicts[job] = judge(job, verdicts)
            print(json.dumps([job, verdicts[job]]), file=answers, flush=True)
            if verdicts[job]["status"] not in (PASSED, SKIPPED) and not is_sound():
                return


def end(process: "subprocess.Popen[bytes]") -> None:
    """Kill a child. One that is stuck in a driver cannot die, and is left behind."""
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)


def _answers(folder: Path) -> dict[str, TrialVerdict | None]:
    """By job that has started: its verdict, once it has one."""
    return dict(map(json.loads, (folder / _ANSWERS).read_text(encoding="ascii").split("\n")[:-1]))


def _run_child(
    module: str,
    folder: Path,
    arguments: Sequence[str],
    settings: Mapping[str, str],
    checkpoint: Callable[[], None],
    jobs: Sequence[str],
    hear: Callable[[Mapping[str, TrialVerdict]], None],
) -> NinodesError | None:
    """Returns a CrashError if the child dies or hangs, and a NinodesError if it raises."""
    # The engine's folder goes on the path of that process only, because an embedded Python ignores PYTHONPATH.
    # Torch comes first: on Windows with ROCm, Triton does not load before it.
    start = "import sys; sys.path.insert(0, sys.argv.pop(1)); import torch; "
    start += f"from {ENGINE.name}.{module} import main; main(*sys.argv[2:])"
    command = [sys.executable, "-B", "-c", start, str(ENGINE.parent), str(folder), *arguments]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)
    try:
        answers: dict[str, TrialVerdict | None] = {}
        heard = time.monotonic()
        while True:
            status = process.poll()
            if (now := _answers(folder)) != answers:
                answers, heard = now, time.monotonic()
                hear({job: verdict for job, verdict in answers.items() if verdict})
            finished = all(map(answers.get, jobs))
            if status is not None or time.monotonic() - heard > (EXIT_SECONDS if finished else JOB_SECONDS):
                break
            checkpoint()
            time.sleep(0.05)
    finally:
        end(process)
    if finished or (status == 0 and answers and all(answers.values())):
        return None
    if status is None:
        return CrashError(f"its process did not end within {JOB_SECONDS:g} s")
    if status in _INTERRUPTED:
        raise InterruptedError("a process of ours was stopped from outside before it had finished")
    last = (folder / "log").read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
    return (NinodesError if status == 1 else CrashError)(f"its process ended with status {status}: {last[:300]}")
