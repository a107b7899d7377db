"""ComfyUI's server, with its queue and its history. Where there is none to be had, both look empty."""

import json
import sys
from collections import deque
from typing import Any, NamedTuple

from ...rocm_ninodes.errors import NinodesError
from .needs import PROMPTS, UNLOADING

EDITORS: deque[str] = deque(maxlen=256)
"""The clients in which our scripts run."""


class Job(NamedTuple):
    """An item of ComfyUI's queue, without the user's keys."""

    id: str
    prompt: dict[str, Any]
    extra: dict[str, Any]
    outputs: list[str]
    """The output nodes that it is to run."""

    @property
    def workflow_id(self) -> Any:
        """The editor's id of the workflow that it was made from, or None."""
        texts = self.extra.get("extra_pnginfo")
        workflow = texts.get("workflow") if isinstance(texts, dict) else None
        return workflow.get("id") if isinstance(workflow, dict) else None


class Ended(NamedTuple):
    """An entry of ComfyUI's history."""

    job: Job
    events: dict[str, Any]
    """Its status messages by name, such as "execution_success"."""


def prompt_server() -> Any:
    """None if ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _queue() -> Any:
    server = prompt_server()
    return None if server is None or PROMPTS.lack else server.prompt_queue


def running_job(prompt_id: str) -> Job | None:
    """A prompt's job, while it runs."""
    running = list(queue.currently_running.values()) if (queue := _queue()) else []
    return next((Job(*item[1:5]) for item in running if item[1] == prompt_id), None)


def is_running(prompt_id: str) -> bool:
    """Whether a prompt has started, and has not ended."""
    queue = _queue()
    return queue is not None and prompt_id in [item[1] for item in list(queue.currently_running.values())]


def waiting_jobs() -> list[Job]:
    """The jobs that run, or have yet to, in that order."""
    running, queued = queue.get_current_queue_volatile() if (queue := _queue()) else ((), ())
    return [Job(*item[1:5]) for item in (*running, *sorted(queued, key=lambda item: item[0]))]


def ended_jobs(prompt_id: str | None = None, most: int | None = None) -> list[Ended]:
    """The job with this id, or the latest ones."""
    history = queue.get_history(prompt_id, max_items=most, map_function=dict) if (queue := _queue()) else {}
    return [Ended(Job(*entry["prompt"][1:5]), dict(entry["status"]["messages"])) for entry in history.values()]


class _WithBody:
    """A client's request, with another body."""

    def __init__(self, request: Any, body: dict[str, Any]) -> None:
        self._request = request
        self._body = body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    async def json(self) -> dict[str, Any]:
        return self._body


async def queue_prompt(request: Any, body: dict[str, Any]) -> str:
    """Hand a body to ComfyUI's own POST /prompt, with all its checks, for the client of `request`. Returns its id."""
    routes = (route for route in prompt_server().routes if getattr(route, "path", "") == "/prompt")
    handler = next(route.handler for route in routes if route.method == "POST")
    answer = json.loads((await handler(_WithBody(request, body))).text)
    if "prompt_id" not in answer:
        errors = [error for node in (answer.get("node_errors") or {}).values() for error in node["errors"]]
        first = [*errors, answer["error"]][0]
        raise NinodesError(f"ComfyUI refuses a saved prompt. {first['message']}: {first['details']}"[:400])
    return str(answer["prompt_id"])


def delete_job(prompt_id: str) -> None:
    """Take a job that has not started out of the queue."""
    _queue().delete_queue_item(lambda item: item[1] == prompt_id)


def ask_to_unload_models() -> None:
    """ComfyUI's worker does so as soon as it is idle."""
    if not UNLOADING.lack:
        _queue().set_flag("unload_models", True)


def running_editor() -> str | None:
    """The editor that queued the running workflow, if one did."""
    client = prompt_server().client_id if _queue() else None
    return client if client in EDITORS else None


def is_connected(client: str) -> bool:
    """Whether a client's socket is open."""
    return client in prompt_server().sockets


def notify(notice: dict[str, Any]) -> None:
    """Send web/notices.js a message, in the editor that queued the running workflow, if one did."""
    if (editor := running_editor()) is not None:
        prompt_server().send_sync("rocm-ninodes.notice", notice, editor)
