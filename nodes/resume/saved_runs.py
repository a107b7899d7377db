"""Listing the saved runs, queueing one again, and discarding one. Nothing here runs unless a client asks."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import web

from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.resume.shelf import Record
from ..host.server import ended_jobs, queue_prompt, waiting_jobs
from .keeper import settled, shelf

_SHOWN = ("id", "ending", "saved", "workflow", "sampler", "step", "steps", "starts_again")
_POLL_SECONDS = 1.0
_one_at_a_time = asyncio.Lock()
_following: set[asyncio.Task[None]] = set()


def listed() -> list[dict[str, Any]]:
    """The latest first. What is in the queue again is left out."""
    runs = []
    with settled() as queue:
        shelf().tidy(queue)
        for record in shelf().stopped():
            if keys := [key for key in record.prompts if key not in queue]:
                counts = {"has_prompt": record.prompt in keys, "waiting": sum(key != record.prompt for key in keys)}
                runs.append({name: getattr(record, name) for name in _SHOWN} | counts)
    return runs


def discard(run: str) -> None:
    """Delete a run with its steps and its queue."""
    with _stopped(run) as (record, queued):
        try:
            shelf().release(record, record.prompts)
        except OSError as error:
            raise NinodesError(f"{error.filename} cannot be deleted: {error.strerror}.") from error
        shelf().tidy(queued)


async def resume(run: str, request: web.Request, client: object, extra: dict[str, Any]) -> dict[str, list[str]]:
    """Queue a run's prompt and those that waited. Gives their "prompt_ids", and sentences on any "problems"."""
    queued: dict[str, str] = {}
    problems = []
    async with _one_at_a_time:
        for key, saved in await asyncio.to_thread(_prompts_to_queue, run):
            if saved is None:
                problems.append("A saved prompt is damaged. Queue it again from its workflow.")
                continue
            body = saved["request"] | ({"client_id": client} if client else {})
            body["extra_data"] = body.get("extra_data", {}) | extra
            try:
                queued[await queue_prompt(request, body)] = key
            except NinodesError as error:
                problems.append(str(error))
            if saved.get("without_keys"):
                problems.append("A node held a key or a password. Those are never saved, so it now has none.")
    if not queued:
        raise NinodesError(" ".join(dict.fromkeys(problems)) or "This run is in the queue already.")
    task = asyncio.create_task(_follow(run, dict(queued)))
    _following.add(task)
    task.add_done_callback(_following.discard)
    return {"prompt_ids": list(queued), "problems": list(dict.fromkeys(problems))}


@contextmanager
def _stopped(run: str) -> Iterator[tuple[Record, set[str]]]:
    """With the keys of the prompts in the queue."""
    with settled() as queue:
        record = next((record for record in shelf().stopped() if record.id == run), None)
        if record is None:
            raise NinodesError("No saved run has this id. It has been resumed or discarded, or was 7 days old.")
        yield record, set(queue)


def _prompts_to_queue(run: str) -> list[tuple[str, dict[str, Any] | None]]:
    with _stopped(run) as (record, queued):
        return [(key, shelf().read_prompt(key)) for key in record.prompts if key not in queued]


async def _follow(run: str, queued: dict[str, str]) -> None:
    """A prompt that has no keeper, as with the switch off, would be offered again after it has succeeded."""
    while queued:
        await asyncio.sleep(_POLL_SECONDS)
        for prompt_id in queued.keys() - {job.id for job in waiting_jobs()}:
            key = queued.pop(prompt_id)
            if any("execution_success" in ended.events for ended in ended_jobs(prompt_id)):
                await asyncio.to_thread(_release, run, key)


def _release(run: str, key: str) -> None:
    with suppress(NinodesError, OSError), _stopped(run) as (record, queued):
        shelf().release(record, [key])
        shelf().tidy(queued)
