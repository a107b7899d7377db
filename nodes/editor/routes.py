"""What the scripts in web/ ask of the server. Input that cannot be used gets status 400 and a sentence."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from functools import partial, wraps
from typing import Any

import nodes as stock
from aiohttp import web

from ...rocm_ninodes.comparison.prompts import pairing_of, tag_of
from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.text import parse_json
from ...rocm_ninodes.workflows.building import sources_of
from ...rocm_ninodes.workflows.convert import Choice, convert
from ...rocm_ninodes.workflows.kinds import TypedPrompt
from ...rocm_ninodes.workflows.legacy import LEGACY, ONLY_DISPLAY, SUCCESSORS, legacy_title
from ...rocm_ninodes.workflows.twins import FORECAST, REPORT
from .. import setting
from ..compare import session
from ..host.catalog import kind_of, title_of
from ..host.checks import Service
from ..host.needs import COMPARE, PROMPTS, RESUMING, SETTINGS, what_is_off
from ..host.server import EDITORS, Job, ended_jobs, running_job, waiting_jobs
from ..kept.memory import expire
from ..resume import saved_runs
from ..run import life
from ..run.reporting import account_of, written
from ..switch import queueing
from . import selftest

_Handler = Callable[[web.Request], Awaitable[Any]]
_PAUSE_SECONDS = 0.05
_MOST_PAUSES = 100
_MOST_MISSED = 16


def add_routes(routes: web.RouteTableDef) -> None:
    """ComfyUI also serves each under /api."""
    for method, path, handler in (
        ("GET", "switch", _switch),
        ("POST", "switch", _set_switch),
        ("POST", "editor", _note_editor),
        ("GET", "report/{prompt_id}", _report),
        ("GET", "legacy", _legacy_nodes),
        ("POST", "convert", _convert),
        ("POST", "compare", _begin_comparison),
        ("GET", "compare/{id}", _comparison_result),
        ("POST", "compare/{id}/end", _end_comparison),
        ("GET", "resume", _saved_runs),
        ("POST", "resume/{id}", _resume),
        ("POST", "resume/{id}/discard", _discard),
        ("POST", "selftest", _start_selftest),
        ("GET", "selftest", _selftest_state),
        ("POST", "selftest/end", _end_selftest),
    ):
        routes.route(method, f"/rocm-ninodes/{path}")(_answering(handler))


def _answering(handler: _Handler) -> _Handler:
    @wraps(handler)
    async def answer(request: web.Request) -> web.Response:
        try:
            return web.json_response(await handler(request))
        except NinodesError as error:
            return web.json_response({"error": str(error)}, status=400)

    return answer


async def _body(request: web.Request) -> dict[str, Any]:
    """A form on another site cannot send this content type."""
    body = parse_json(await request.read(), "The request") if request.content_type == "application/json" else None
    if not isinstance(body, dict):
        raise NinodesError("Expected a JSON object, sent as application/json.")
    return body


def _require(service: Service) -> None:
    if service.lack:
        raise NinodesError(f"ROCm Ninodes does without {service.title}, because {service.lack}.")


async def _switch(request: web.Request) -> Any:
    return {**asdict(setting.current()), "fixed": sorted({setting.VARIABLES[name] for name in setting.fixed()})}


async def _set_switch(request: web.Request) -> Any:
    _require(SETTINGS)
    was_on = setting.current().on
    setting.change(await _body(request))
    if was_on and not setting.current().on:
        expire()
    queueing.sweep()
    return await _switch(request)


async def _note_editor(request: web.Request) -> Any:
    """Answers with the editor's latest runs, which may have ended while its page was loading."""
    if isinstance(client := (await _body(request)).get("client"), str) and client not in EDITORS:
        EDITORS.append(client[:128])
    latest = (job for job, _ in ended_jobs(most=_MOST_MISSED))
    ended = [job.id for job in latest if job.extra.get("client_id") == client and _is_reported(job)]
    return {"ended": ended, "changes": what_is_off()}


async def _settled(is_busy: Callable[[], object]) -> None:
    """ComfyUI announces the end of a run just before it leaves the queue and enters the history."""
    for _ in range(_MOST_PAUSES):
        if not is_busy():
            break
        await asyncio.sleep(_PAUSE_SECONDS)


async def _report(request: web.Request) -> Any:
    prompt_id = request.match_info["prompt_id"]
    await _settled(partial(running_job, prompt_id))
    if not (ended := ended_jobs(prompt_id)):
        if any(job.id == prompt_id for job in waiting_jobs()):
            raise NinodesError("This run has not ended yet, so there is no report.")
        _require(PROMPTS)
        raise NinodesError("No run has this id. Reports are not kept over a restart, or once the history is cleared.")
    job, events = ended[0]
    queueing.sweep()
    for_editor = "editor" in request.query
    if for_editor and not _is_reported(job):
        return None
    account = await asyncio.to_thread(account_of, job, events)
    report = asdict(await asyncio.to_thread(written, account))
    report["has_fault"] = any(stage.logged.fault for stage in account.stages)
    return report | _for_editor(job, events) if for_editor else report


def _is_reported(job: Job) -> bool:
    """Whether the editor keeps a report on it. A comparison's runs have a result of their own."""
    return not tag_of(job.prompt) and bool(life.find(job.id).setting.active or life.find(job.id).watch)


def _for_editor(job: Job, events: Mapping[str, Any]) -> dict[str, Any]:
    """Where web/runs.js shows a report. It adds the input "report" to each Report node as it queues."""
    nodes = {key: job.prompt[key] for key in sources_of(job.prompt, job.outputs)}
    if error := events.get("execution_error"):
        title = TypedPrompt(job.prompt, kind_of).title(error["node_id"])
        error = {name: error[name] for name in ("node_id", "exception_type", "exception_message")} | {"title": title}
    forecasts = any(node["class_type"] == FORECAST for node in nodes.values())
    return {
        "workflow": job.workflow_id,
        "ended": max(event["timestamp"] for event in events.values()),
        "announce": "execution_success" in events and (life.find(job.id).setting.active or forecasts),
        "boxes": {key: node["inputs"].get("report") for key, node in nodes.items() if node["class_type"] == REPORT},
        "error": error,
    }


async def _legacy_nodes(request: web.Request) -> Any:
    """The earlier pack's nodes that we replace or leave out, unless it is installed."""
    forms: dict[str, dict[str, Any]] = {old: {"widgets": (), "sockets": ()} for old in ONLY_DISPLAY}
    forms |= {old: asdict(successor) for old, successor in SUCCESSORS.items()}
    return {old: form | {"title": legacy_title(old)} for old, form in forms.items() if kind_of(old) is None}


async def _convert(request: web.Request) -> Any:
    body = await _body(request)
    workflow, to_stock = body.get("workflow"), body.get("to_stock", False)
    if not isinstance(workflow, dict) or not isinstance(workflow.get("nodes"), list) or not isinstance(to_stock, bool):
        raise NinodesError('Expected "workflow" in the UI format, and "to_stock" as true or false.')
    result = convert(workflow, to_stock=to_stock, only=_choice(body.get("only")), title_of=_title)
    return {"workflow": result.workflow, "changes": result.changes, "lost": result.lost, "left": result.left}


def _title(name: str) -> str:
    return legacy_title(name) if name in LEGACY else title_of(name)


def _choice(only: object) -> Choice | None:
    if only is None:
        return None
    if only == "legacy":
        missing = LEGACY - stock.NODE_CLASS_MAPPINGS.keys()
        return lambda graph, node: node.get("type") in missing
    if not isinstance(only, dict) or only.keys() != {"graph", "node"}:
        raise NinodesError('Expected "only" as "legacy", or as the ids of a "graph" and a "node".')
    return lambda graph, node: graph.data.get("id") == only["graph"] and str(node.get("id")) == str(only["node"])


async def _begin_comparison(request: web.Request) -> Any:
    _require(COMPARE)
    body = await _body(request)
    prompt, timed = body.get("prompt"), body.get("timed")
    if not isinstance(prompt, dict) or not prompt or type(timed) is not int or not 1 <= timed <= session.MOST_TIMED:
        raise NinodesError(f'Expected "prompt" with at least one node, and "timed" from 1 to {session.MOST_TIMED}.')
    comparison = session.begin(pairing_of(prompt, kind_of), timed)
    runs = [
        {"side": side, "prompt": comparison.pairing.prompt(side, comparison.id, run)}
        for run, side in comparison.runs.items()
    ]
    return {"id": comparison.id, "runs": runs}


async def _comparison_result(request: web.Request) -> Any:
    comparison = session.find(request.match_info["id"])
    await _settled(comparison.jobs)
    return await asyncio.to_thread(comparison.result)


async def _end_comparison(request: web.Request) -> Any:
    await _body(request)
    session.end(request.match_info["id"])
    return {}


async def _saved_runs(request: web.Request) -> Any:
    _require(RESUMING)
    return {"runs": await asyncio.to_thread(saved_runs.listed)}


async def _resume(request: web.Request) -> Any:
    _require(RESUMING)
    body = await _body(request)
    client = body.get("client_id") or ""
    extra = body.get("extra_data", {})
    if not isinstance(client, str) or not isinstance(extra, dict):
        raise NinodesError('Expected "client_id" as a text and "extra_data" as an object, or neither.')
    return await saved_runs.resume(request.match_info["id"], request, client, extra)


async def _discard(request: web.Request) -> Any:
    _require(RESUMING)
    await _body(request)
    await asyncio.to_thread(saved_runs.discard, request.match_info["id"])
    return {}


async def _start_selftest(request: web.Request) -> Any:
    await _body(request)
    selftest.start()
    return selftest.state()


async def _selftest_state(request: web.Request) -> Any:
    return selftest.state()


async def _end_selftest(request: web.Request) -> Any:
    await _body(request)
    selftest.cancel()
    return {}
