"""What the scripts in web/ ask of the server. Input that cannot be used gets status 400 and a sentence."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial, wraps
from typing import Any

import nodes as stock
from aiohttp import web

from ..rocm_ninodes.errors import NinodesError
from ..rocm_ninodes.text import parse_json
from ..rocm_ninodes.workflows.comparing import plan_comparison, tag_of
from ..rocm_ninodes.workflows.convert import Choice, convert
from ..rocm_ninodes.workflows.legacy import LEGACY, ONLY_DISPLAY, legacy_title
from . import selftest, watching
from .catalog import kind_of, title_of
from .compare import session
from .host import EDITORS, prompt_server, running_job
from .kept.memory import expire
from .reporting import account_of, written
from .switch import overrides, setting
from .switch.queued import setting_of

_Handler = Callable[[web.Request], Awaitable[Any]]
_PAUSE_SECONDS, _MOST_PAUSES = 0.05, 100


def add_routes(routes: web.RouteTableDef) -> None:
    """ComfyUI also serves each under /api."""
    for method, path, handler in (
        ("GET", "switch", _switch),
        ("POST", "switch", _set_switch),
        ("POST", "editor", _note_editor),
        ("GET", "report/{prompt_id}", _report),
        ("GET", "displays", _displays),
        ("POST", "convert", _convert),
        ("POST", "compare", _begin_comparison),
        ("GET", "compare/{id}", _comparison_result),
        ("POST", "compare/{id}/end", _end_comparison),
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


async def _switch(request: web.Request) -> Any:
    return {**asdict(setting.current()), "fixed": sorted({setting.VARIABLES[name] for name in setting.fixed()})}


async def _set_switch(request: web.Request) -> Any:
    was_on = setting.current().on
    setting.change(await _body(request))
    if was_on and not setting.current().on:
        expire()
    overrides.release()
    return await _switch(request)


async def _note_editor(request: web.Request) -> Any:
    if isinstance(client := (await _body(request)).get("client"), str) and client not in EDITORS:
        EDITORS.append(client[:128])
    return {}


async def _settled(is_busy: Callable[[], object]) -> None:
    """ComfyUI announces the end of a run just before it leaves the queue and enters the history."""
    for _ in range(_MOST_PAUSES):
        if not is_busy():
            break
        await asyncio.sleep(_PAUSE_SECONDS)


async def _report(request: web.Request) -> Any:
    prompt_id = request.match_info["prompt_id"]
    await _settled(partial(running_job, prompt_id))
    if (entry := prompt_server().prompt_queue.get_history(prompt_id, map_function=dict).get(prompt_id)) is None:
        raise NinodesError("No run with this id has finished, so there is no report.")
    job, switched = entry["prompt"], setting_of(prompt_id).active
    if "editor" in request.query and (tag_of(job[2]) or not (switched or watching.find(prompt_id))):
        return None
    report = await asyncio.to_thread(lambda: written(account_of(job, entry["status"]["completed"])))
    workflow = (job[3].get("extra_pnginfo") or {}).get("workflow") if "editor" in request.query else None
    return asdict(report) | (
        {"switched": switched, "workflow": workflow.get("id")} if isinstance(workflow, dict) else {}
    )


async def _displays(request: web.Request) -> Any:
    return ONLY_DISPLAY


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
    body = await _body(request)
    prompt, timed = body.get("prompt"), body.get("timed")
    if not isinstance(prompt, dict) or not prompt or type(timed) is not int or not 1 <= timed <= session.MOST_TIMED:
        raise NinodesError(f'Expected "prompt" with at least one node, and "timed" from 1 to {session.MOST_TIMED}.')
    comparison = session.begin(plan_comparison(prompt, kind_of), timed)
    runs = [
        {"side": comparison.side(run), "prompt": comparison.plan.prompt(comparison.side(run), comparison.id, run)}
        for run in comparison.runs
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
