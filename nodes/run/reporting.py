"""The report on a prompt of this server, for the Report node and for the notice after a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import comfy.model_management as management

from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.kernels.launch import kernel_status
from ...rocm_ninodes.report.account import Account, Stage
from ...rocm_ninodes.report.stages import Observations, stages_of
from ...rocm_ninodes.report.wording import Report, report
from ...rocm_ninodes.workflows.kinds import TypedPrompt
from ...rocm_ninodes.workflows.twins import REPORT
from ..host.catalog import kind_of, title_of
from ..host.memory import is_paging
from ..host.needs import what_is_off
from ..host.server import Job
from . import history, life
from .running import RECENT

_MOST_LETTERS = 600
"""Of an error's message."""


def account_of(job: Job, events: Mapping[str, Any] | None = None) -> Account:
    """What is known of a job. `events` are the status messages of its history, once it has ended."""
    prompt_id, nodes, _, outputs = job
    lived = life.find(prompt_id)
    prompt = TypedPrompt(nodes, kind_of)
    setting = lived.setting
    error = (events or {}).get("execution_error")
    stopped = events is not None and "execution_success" not in events
    signatures = history.signatures(nodes, outputs, setting)
    found = {key: run for key, name in signatures.items() if (run := history.MEMORY.find(prompt_id, key, name))}
    fresh = {key for key, run in found.items() if (run.prompt_id, run.key) == (prompt_id, key)}
    outcomes = {key: run.outcomes for key, run in found.items() if key in fresh or not stopped}
    trace = Observations(prompt, sorted(outputs), outcomes, fresh, complete=not history.MEMORY.has_forgotten)
    if watch := lived.watch:
        trace = replace(trace, started=set(watch.reached), elapsed=dict(watch.elapsed), logged=dict(watch.logged))
    stages = [
        stage for stage in stages_of(trace) if not stopped or stage.outcomes or stage.elapsed or stage.logged.fault
    ]
    account = Account(stages, "cancelled" if stopped else trace.ending, "", setting.on, setting.forecast)
    if lived.has_missed_the_switch:
        account = replace(account, host_changes=[life.MISSED_THE_SWITCH])
    if error:
        message = error["exception_message"].strip()[:_MOST_LETTERS] or error["exception_type"]
        return replace(account, ending="failed", failure=f'"{prompt.title(error["node_id"])}" failed: {message}')
    return account


def account_of_latest_runs() -> Account:
    """Where ComfyUI is used as a library there is no workflow, so the runs since the last report stand for one."""
    start = max((index + 1 for index, outcome in enumerate(RECENT) if outcome.node == REPORT), default=0)
    outcomes = list(RECENT)[start:]
    pictures = frozenset(["latest"] if any(outcome.role in ("decode", "upscale") for outcome in outcomes) else [])
    titles = (title_of(outcome.node.partition(".")[0]) for outcome in outcomes)
    stages = [
        Stage(title, "", [outcome], pictures=pictures, forecaster=title, elapsed=outcome.seconds * (not outcome.parent))
        for title, outcome in zip(titles, outcomes, strict=True)
    ]
    if len(outcomes) == RECENT.maxlen:
        stages.insert(0, Stage("Earlier work", pictures=pictures, doubt="it is no longer remembered"))
    return Account(stages)


def written(account: Account) -> Report:
    """The report, with what this device and this ComfyUI add."""
    device = management.get_torch_device()
    hardware = describe(device)
    name = hardware.name + (", with DynamicVRAM" if is_paging() else "")
    kernels_off = kernel_status(hardware, device).off
    account = replace(account, host_changes=[*what_is_off(), *account.host_changes])
    return report(replace(account, device=name, on_gpu=device.type == "cuda", kernels_off=kernels_off))
