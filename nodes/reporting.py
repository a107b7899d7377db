"""The report on a prompt of this server, for the Report node and for the notice after a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.memory_management
import comfy.model_management as management

from ..rocm_ninodes.hardware import describe
from ..rocm_ninodes.kernels.launch import kernel_status
from ..rocm_ninodes.report.account import Account, Stage
from ..rocm_ninodes.report.stages import Trace, stages_of
from ..rocm_ninodes.report.wording import Report, report
from ..rocm_ninodes.workflows.kinds import TypedPrompt
from ..rocm_ninodes.workflows.twins import REPORT
from . import history, watching
from .catalog import kind_of, title_of
from .run import RECENT
from .switch.queued import setting_of


def account_of(job: Sequence[Any], finished: bool = True) -> Account:
    """`job` is an item of ComfyUI's queue or history: a number, an id, the prompt, its extra data and its outputs."""
    _, prompt_id, prompt, _, outputs = job[:5]
    setting, watch, memory = setting_of(prompt_id), watching.find(prompt_id), history.MEMORY
    signatures = history.signatures(prompt, outputs, setting)
    found = {key: execution for key, name in signatures.items() if (execution := memory.find(prompt_id, key, name))}
    fresh = {key for key, execution in found.items() if (execution.prompt_id, execution.key) == (prompt_id, key)}
    started, elapsed = (set(watch.states), dict(watch.elapsed)) if watch else (set(), {})
    outcomes = {key: execution.outcomes for key, execution in found.items() if finished or key in fresh}
    trace = Trace(
        TypedPrompt(prompt, kind_of), sorted(outputs), outcomes, fresh, started, not memory.has_forgotten, elapsed
    )
    stages = [stage for stage in stages_of(trace) if finished or stage.outcomes or stage.elapsed]
    return Account(stages, trace.ending if finished else "stopped", setting.on, setting.forecast)


def account_of_latest_runs() -> Account:
    """Where ComfyUI is used as a library there is no workflow, so the runs since the last report stand for one."""
    start = max((index + 1 for index, outcome in enumerate(RECENT) if outcome.node == REPORT), default=0)
    outcomes = list(RECENT)[start:]
    pictures = frozenset(["latest"] if any(outcome.role in ("decode", "upscale") for outcome in outcomes) else [])
    titles = (title_of(outcome.node.partition(".")[0]) for outcome in outcomes)
    stages = [
        Stage(title, [outcome], pictures=pictures, forecaster=title)
        for title, outcome in zip(titles, outcomes, strict=True)
    ]
    if len(outcomes) == RECENT.maxlen:
        stages.insert(0, Stage("Earlier work", pictures=pictures, doubt="it is no longer remembered"))
    return Account(stages)


def written(account: Account) -> Report:
    """With what this device adds."""
    device = management.get_torch_device()
    hardware = describe(device)
    result = report(replace(account, on_gpu=device.type == "cuda", kernels_off=kernel_status(hardware, device).off))
    dynamic = ", with DynamicVRAM" if comfy.memory_management.aimdo_enabled else ""
    return replace(result, text=f"{result.text}\n\nDevice: {hardware.name}{dynamic}.")
