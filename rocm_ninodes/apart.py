"""Work in a process of its own, so that a crash, a GPU fault or a hang ends only that process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from .errors import CrashError, NinodesError
from .layout import ENGINE


def run_main(
    module: str,
    title: str,
    arguments: Sequence[str],
    settings: Mapping[str, str],
    checkpoint: Callable[[], None],
    seconds: float,
) -> None:
    """Run `main` of a module of the engine. Raises CrashError if it dies or hangs, and NinodesError if it raises."""
    # The engine's folder goes on the path of that process only, because an embedded Python ignores PYTHONPATH.
    start = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {ENGINE.name}.{module} import main; main()"
    command = [sys.executable, "-B", "-c", start, str(ENGINE.parent), *arguments]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + seconds
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise CrashError(f"{title} did not end within {seconds:g} s")
                checkpoint()
                time.sleep(0.05)
        finally:
            process.kill()
            status = process.wait()
        if status:
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise (NinodesError if status == 1 else CrashError)(f"{title} ended with status {status}: {last[:300]}")
