"""The self-test, started from ComfyUI's menu. It needs the device to itself."""

import threading
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths

from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.log import GB, logger
from ...rocm_ninodes.selftest.origin import issue_form
from ..host.needs import SERVICES, what_is_off
from ..host.server import ask_to_unload_models, waiting_jobs
from ..host.version import host_version

_NEEDED_BYTES = 12 * GB
_BUSY = "The self-test needs the GPU to itself. Start it when the queue is empty."


class Selftest(threading.Thread):
    """One run of it."""

    def __init__(self) -> None:
        super().__init__(name="rocm-ninodes-selftest", daemon=True)
        self.is_cancelled = False
        self.state: dict[str, Any] = {"done": 0, "total": 1, "check": ""}
        """For web/selftest.js. In the end it has an "error", or is empty."""

    def run(self) -> None:
        from ...rocm_ninodes.selftest import markdown, session

        try:
            report = session.run_checks(str(management.get_torch_device()), "auto", self._note, self._checkpoint)
            report["comfyui"] = {"version": host_version(), "lacks": {each.title: each.lack for each in SERVICES}}
            report["verdict"] += what_is_off()
            file = session.save(report, Path(folder_paths.get_output_directory()))
            _result.update(verdict=report["verdict"], date=report["date"], text=markdown.as_markdown(report))
            _result.update(file=str(file), form=issue_form())
            self.state = {}
        except (NinodesError, OSError) as error:
            self.state = {"error": str(error)}
        except Exception as error:  # or the window would wait for ever
            logger.exception("The self-test of ROCm Ninodes failed.")
            self.state = {"error": f"The self-test failed ({error!r}). ComfyUI's log has more."}

    def _note(self, done: int, total: int, check: str) -> None:
        self.state = {"done": done, "total": total, "check": check}

    def _checkpoint(self) -> None:
        if self.is_cancelled:
            raise NinodesError("The self-test was stopped, and nothing was saved.")
        if waiting_jobs():
            raise NinodesError(f"A workflow was queued, so the self-test stopped, and nothing was saved. {_BUSY}")


_latest: list[Selftest] = []
_result: dict[str, Any] = {}
"""Of the last self-test that ran to its end."""


def start() -> None:
    """Start a self-test, unless one is running."""
    if not (_latest and _latest[0].is_alive() and not _latest[0].is_cancelled):
        if waiting_jobs():
            raise NinodesError(_BUSY)
        if describe(management.get_torch_device()).available < _NEEDED_BYTES:
            ask_to_unload_models()
        _latest[:] = [Selftest()]
        _latest[0].start()


def cancel() -> None:
    """Stop the self-test that is running, if one is."""
    for selftest in _latest:
        selftest.is_cancelled = True


def state() -> dict[str, Any]:
    """That of the latest self-test since ComfyUI started, and the last "result"."""
    return {**(_latest[0].state if _latest else {}), "result": dict(_result) or None}
