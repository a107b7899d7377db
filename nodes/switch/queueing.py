"""The switch at the queue: it notes each prompt's setting, and holds the overrides while a prompt needs them.

All of it runs in the server's loop.
"""

import asyncio
import uuid
from dataclasses import replace
from typing import Any

from ...rocm_ninodes.comparison.prompts import tag_of
from ...rocm_ninodes.log import logger
from ...rocm_ninodes.records.outcome import STOCK
from ...rocm_ninodes.workflows.kinds import TypedPrompt
from ...rocm_ninodes.workflows.twins import SWITCHED
from .. import setting
from ..host.catalog import kind_of
from ..host.needs import SWITCH
from ..host.server import ended_jobs, waiting_jobs
from ..kept.memory import expire
from ..run import life
from ..run.life import Life
from . import overrides

PICTURE_KEY = "rocm_ninodes_forecast"
"""A saved picture has this text beside its prompt."""
_POLL_SECONDS = 0.1
_unfinished: list[tuple[Life, asyncio.Task[Any] | None]] = []
"""The prompts with an active setting, each with the server's task that checks it and then queues or refuses it."""
_next_sweep: list[asyncio.TimerHandle] = []


def on_prompt(request: Any) -> Any:
    """ComfyUI's prompt handler. A request that has no id gets one, as it would a moment later."""
    if not isinstance(request, dict) or not isinstance(request.get("prompt"), dict):
        return request
    now = setting.current()
    if side := tag_of(request["prompt"]).get("side"):
        now = life.OFF if side == STOCK else replace(now, on=True)
    if now.active and request.get("prompt_id") is None:
        request["prompt_id"] = str(uuid.uuid4())
    sweep()
    prompt = life.admit(str(request.get("prompt_id")), life.OFF if SWITCH.lack else now)
    if prompt.setting.active:
        overrides.install()
        _unfinished.append((prompt, asyncio.current_task()))
        _sweep_later()
    _note_in_pictures(request, prompt.setting.forecast_speed)
    return request


def sweep() -> None:
    """Conclude the prompts that have left the queue, and put stock's nodes back once none can need ours."""
    waiting = {job.id for job in waiting_jobs()} if _unfinished else set()
    for prompt, request in list(_unfinished):
        if prompt.prompt_id not in waiting and (request is None or request.done()):
            _unfinished.remove((prompt, request))
            _check_that_it_was_reached(prompt)
    if _unfinished:
        _sweep_later()
    elif not setting.current().active and overrides.uninstall():
        expire()
        logger.info("The switch has put stock's nodes back.")


def _sweep_later() -> None:
    """ComfyUI tells nobody when a prompt is refused, is deleted or has ended."""
    while _next_sweep:
        _next_sweep.pop().cancel()
    _next_sweep.append(asyncio.get_running_loop().call_later(_POLL_SECONDS, sweep))


def _check_that_it_was_reached(prompt: Life) -> None:
    """An executor that finds its nodes' methods in another way would pass the switch by in silence."""
    for job, events in () if overrides.reached else ended_jobs(prompt.prompt_id):
        cached = events.get("execution_cached", {}).get("nodes", ())
        ran = TypedPrompt(job.prompt, kind_of).surely_needed(job.outputs) - set(cached)
        names = SWITCHED.intersection(job.prompt[key]["class_type"] for key in ran)
        if "execution_success" in events and any(map(prompt.setting.fingerprint, names)):
            prompt.has_missed_the_switch = True
            logger.warning("%s", life.MISSED_THE_SWITCH)


def _note_in_pictures(request: dict[str, Any], speed: float | None) -> None:
    """A request that is queued again from the history may hold an earlier run's."""
    extra = request.setdefault("extra_data", {}) if speed else request.get("extra_data")
    if isinstance(extra, dict) and isinstance(texts := extra.get("extra_pnginfo") or {}, dict):
        texts.pop(PICTURE_KEY, None)
        if speed:
            extra["extra_pnginfo"] = {**texts, PICTURE_KEY: {"format": 1, "speed": speed}}
