"""The self-test, started from ComfyUI's menu. It needs the device to itself."""

import threading
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths

from ..rocm_ninodes.errors import NinodesError
from ..rocm_ninodes.hardware import describe
from ..rocm_ninodes.log import GB, logger
from . import host

_NEEDED_BYTES = 12 * GB
_BUSY = "The self-test needs the GPU to itself. Start it when the queue is empty."


class Selftest(threading.Thread):
    """One run of it."""

    def __init__(self) -> None:
        super().__init__(name="rocm-ninodes-selftest", daemon=True)
        self.is_cancelled = False
        self.state: dict[str, Any] = {"done": 0, "total": 1, "check": ""}
        """For web/selftest.js. In the end it has an "error", or the "verdict", the "text" and the "file"."""

    def run(self) -> None:
        from ..rocm_ninodes.selftest import markdown, session

        try:
            report = session.run_checks(str(management.get_torch_device()), "auto", self._note, self._checkpoint)
            file = session.save(report, Path(folder_paths.get_output_directory()))
            self.state = {"verdict": report["verdict"], "text": markdown.as_markdown(report), "file": str(file)}
        except (NinodesError, OSError) as error:
            self.state = {"error": str(error)}
        except Exception as error:  # or the window would wait for ever
            logger.exception("The self-test of ROCm Ninodes failed.")
            self.state = {"error": f"The self-test failed ({error!r}). ComfyUI's log has more."}

    def _note(self, done: int, total: int, check: str) -> None:
        self.state = {"done": done, "total": total, "check": check}

    def _checkpoint(self) -> None:
        if self.is_cancelled:
            raise NinodesError("The self-test was cancelled.")
        if host.waiting_jobs():
            raise NinodesError(f"A workflow was queued, so the self-test stopped. {_BUSY}")


_latest: list[Selftest] = []


def start() -> Selftest:
    """The one that is running, or else a new one."""
    if not (_latest and _latest[0].is_alive() and not _latest[0].is_cancelled):
        if host.waiting_jobs():
            raise NinodesError(_BUSY)
        if describe(management.get_torch_device()).available < _NEEDED_BYTES:
            host.prompt_server().prompt_queue.set_flag("unload_models", True)
        _latest[:] = [Selftest()]
        _latest[0].start()
    return _latest[0]


def latest() -> Selftest:
    """Since ComfyUI started."""
    if not _latest:
        raise NinodesError("No self-test has been started.")
    return _latest[0]
