"""The report on a prompt of this server, for the Report node and for the notice after a run."""

from collections.abc import Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management as management

from ..rocm_ninodes.doctor.account import Account, Stage, direction
from ..rocm_ninodes.doctor.report import Report, report
from ..rocm_ninodes.doctor.stages import Trace, stages_of
from ..rocm_ninodes.hardware import describe
from ..rocm_ninodes.kernels.standing import why_off
from ..rocm_ninodes.records.outcome import RunOutcome
from ..rocm_ninodes.workflows.kinds import TypedPrompt
from ..rocm_ninodes.workflows.twins import REPORT
from . import history
from .catalog import kind_of
from .run import RECENT
from .switch.handler import KEY


def report_on(job: Sequence[Any]) -> Report:
    """`job` is an item of ComfyUI's queue or history: a number, an id, the prompt, its extra data and its outputs."""
    _, prompt_id, prompt, extra, outputs = job[:5]
    switch, memory = extra.get(KEY, {}), history.MEMORY
    signatures = history.signatures(prompt, outputs)
    found = {key: each for key, name in signatures.items() if (each := memory.find(prompt_id, key, name))}
    trace = Trace(
        TypedPrompt(prompt, kind_of),
        sorted(outputs),
        {key: each.outcomes for key, each in found.items()},
        {key for key, each in found.items() if (each.prompt_id, each.key) == (prompt_id, key)},
        memory.started(prompt_id),
        not memory.has_forgotten,
        set(switch.get("changed", ())),
    )
    return _written(stages_of(trace), switch.get("note", ""))


def report_on_latest_runs() -> Report:
    """Where ComfyUI is used as a library there is no workflow, so the runs since the last report stand for one."""
    start = max((index + 1 for index, each in enumerate(RECENT) if each.node == REPORT), default=0)
    outcomes = list(RECENT)[start:]
    pictures = frozenset(["latest"] if any(direction(each) == "decode" for each in outcomes) else [])
    stages = [Stage(_title(each), [each], pictures=pictures) for each in outcomes]
    if len(outcomes) == RECENT.maxlen:
        stages.insert(0, Stage("Earlier work", pictures=pictures, doubt="it is no longer remembered"))
    return _written(stages, "")


def _title(outcome: RunOutcome) -> str:
    kind = kind_of(outcome.node.partition(".")[0])
    return kind.title if kind else outcome.node


def _written(stages: Sequence[Stage], note: str) -> Report:
    device = management.get_torch_device()
    hardware = describe(device)
    written = report(Account(stages, device.type == "cuda", why_off(hardware, device), note))
    dynamic = ", with DynamicVRAM" if comfy.memory_management.aimdo_enabled else ""
    return Report(written.notice, f"{written.text}\n\nDevice: {hardware.name}{dynamic}.")
