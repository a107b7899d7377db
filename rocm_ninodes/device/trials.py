"""Trying on the device, in a child process, what might crash it. A verdict is stored, so that it is found once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from ..errors import is_out_of_memory
from ..hardware import describe, synchronize
from ..store import Store
from .flags import strict_math, without_miopen
from .subprocess import CRASHED, FAILED, PASSED, SKIPPED, WRONG, TrialVerdict


class SkippedError(Exception):
    """A check does not apply to this machine. The message says why."""


class WrongError(Exception):
    """A result differs from its reference."""


@contextmanager
def on_trial(name: str) -> Iterator[torch.device]:
    """In the child: the device, set up as our nodes have it in ComfyUI."""
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    try:
        with torch.inference_mode(), strict_math(), without_miopen(describe(device)):
            yield device
    finally:
        with suppress(RuntimeError):
            synchronize(device)  # on Windows with ROCm, a process that does not wait for its work hangs as it exits


def verdict_of(check: Callable[[], Mapping[str, object] | None], device: torch.device) -> TrialVerdict:
    """A check returns what it has measured, if anything."""
    try:
        measured = check() or {}
        synchronize(device)
    except (SkippedError, WrongError) as error:
        return {"status": SKIPPED if isinstance(error, SkippedError) else WRONG, "reason": str(error)}
    except Exception as error:  # whatever a driver, a compiler or torch raises is this check's verdict
        return {
            "status": FAILED,
            "reason": f"{type(error).__name__}: {error}"[:300],
            "out_of_memory": is_out_of_memory(error),
        }
    return {"status": PASSED, **measured}


def is_alive(device: torch.device) -> bool:
    """Whether it still computes, after an error."""
    try:
        return bool(torch.ones(1, device=device).item())
    except (RuntimeError, AssertionError):
        return False


def remember(store: Store, key: str, verdict: TrialVerdict) -> None:
    """Keep True, or how it crashed or was wrong. A plain error may be mended by an install, so it is tried again."""
    if verdict["status"] == PASSED:
        store.put(key, True)
    elif verdict["status"] in (WRONG, CRASHED):
        store.put(key, verdict["reason"])
