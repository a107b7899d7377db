"""The process that touches the device."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial

import torch

from ..device.subprocess import CRASHED, FAILED, SKIPPED, WRONG, TrialVerdict, work_through
from ..device.trials import is_alive, on_trial, remember, verdict_of
from ..kernels.launch import kernel_status
from ..store import store_for
from . import paths, races, timings
from .rig import Check, Rig

UNAVAILABLE = "unavailable"
"""The status of a candidate that this torch cannot run."""
FAULTS = (WRONG, FAILED, CRASHED)
DEVICE, KERNELS = "device", "kernels in use"


def all_checks() -> list[Check]:
    """In the order in which they run."""
    return [
        Check(DEVICE, lambda rig: {**asdict(rig.hardware), "full_size": rig.full}),
        *paths.checks(),
        *timings.checks(),
        *races.checks(),
        Check(KERNELS, lambda rig: kernel_status(rig.hardware, rig.device)._asdict()),
    ]


class Judge:
    """Runs checks by name. The nodes get its verdicts on kernels and libraries, in place of an earlier trial's."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._checks, self._told = rig, {check.name: check for check in all_checks()}, set[str]()

    def __call__(self, name: str, earlier: Mapping[str, TrialVerdict]) -> TrialVerdict:
        for done in earlier.keys() - self._told:  # with any that crashed the process before this one
            self._told.add(done)
            if (key := self._checks[done].trial_key) and earlier[done]["status"] != SKIPPED:
                remember(store_for(self._rig.hardware), key(self._rig), earlier[done])
        check, device = self._checks[name], self._rig.device
        verdict = verdict_of(partial(check.run, self._rig), device)
        if verdict["status"] == FAILED and check.optional and is_alive(device):
            verdict["status"] = UNAVAILABLE
        return verdict


def main(name: str, size: str) -> None:
    """In a child process."""
    with on_trial(("cuda:0" if torch.cuda.is_available() else "cpu") if name == "auto" else name) as device:
        work_through(Judge(Rig(device, size)), partial(is_alive, device))
