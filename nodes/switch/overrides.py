"""The switch's one monkeypatch: two attributes of stock's node classes, while a prompt may need them.

Each answers as ours only to ComfyUI's executor, and only in a prompt that was queued with an active setting. A pack
that calls, subclasses or wraps a stock node meets what was there before.
"""

import asyncio
import inspect
import uuid
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any

import nodes as stock
from comfy_api.internal import first_real_override
from comfy_api.latest import io
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.policy import MIXED
from ...rocm_ninodes.records.outcome import STOCK
from ...rocm_ninodes.workflows.comparing import tag_of
from ...rocm_ninodes.workflows.twins import LOADERS, SWITCHED
from .. import host, watching
from ..kept.memory import expire
from . import queued, setting, tuned

PICTURE_KEY = "rocm_ninodes_forecast"
"""A saved picture has this text beside its prompt."""
_ABSENT: Any = object()
_POLL_SECONDS = 0.1
_installed: list["_Override"] = []
_requests: set[asyncio.Task[Any]] = set()
"""Those whose prompt needs the overrides, and may not be in the queue yet."""
_later: list[asyncio.TimerHandle] = []


class _Override:
    """A descriptor. `ours` gets the stock id, the setting, stock's method and the inputs."""

    def __init__(self, name: str, node: type, attribute: str, ours: Callable[..., Any]) -> None:
        self.name, self.node, self.attribute, self.ours = name, node, attribute, ours
        self.hidden = vars(node).get(attribute, _ABSENT)
        self.is_new = not hasattr(node, attribute)

    def __get__(self, instance: Any, owner: type) -> Any:
        now = queued.in_force() if owner is self.node and get_executing_context() is None else queued.OFF
        if not now.fingerprint(self.name):
            return self._stocks(instance, owner)
        _begin(now)

        def method(bound: Any, /, *arguments: Any, **inputs: Any) -> Any:
            stocks = (
                None if self.is_new else self._stocks(*((None, bound) if isinstance(bound, type) else (bound, owner)))
            )
            return stocks(*arguments, **inputs) if stocks and arguments else self.ours(self.name, now, stocks, inputs)

        return MethodType(method, owner if instance is None else instance)

    def _stocks(self, instance: Any, owner: type) -> Any:
        if self.hidden is _ABSENT:
            return getattr(super(self.node, owner if instance is None else instance), self.attribute)
        return self.hidden.__get__(instance, owner) if hasattr(self.hidden, "__get__") else self.hidden

    @property
    def in_place(self) -> bool:
        """Another pack may have put its own there since."""
        return vars(self.node).get(self.attribute) is self


def on_prompt(request: Any) -> Any:
    """ComfyUI's prompt handler. A request that has no id gets one, as it would a moment later."""
    if not isinstance(request, dict) or not isinstance(request.get("prompt"), dict):
        return request
    now = setting.current()
    if side := tag_of(request["prompt"]).get("side"):
        now = queued.OFF if side == STOCK else replace(now, on=True)
    if now.active and request.get("prompt_id") is None:
        request["prompt_id"] = str(uuid.uuid4())
    now = queued.note(str(request.get("prompt_id")), now)
    if now.active:
        _install()
        _hold_until_answered()
    else:
        release()
    _note_in_pictures(request, now.forecast_speed)
    return request


def release() -> None:
    """Put stock's attributes back once no prompt can need ours. It runs in the server's loop."""
    while _later:
        _later.pop().cancel()
    if not _installed or _requests or setting.current().active:
        return
    if queued.any_waiting():  # ComfyUI tells nobody when a prompt ends or is deleted
        _later.append(host.prompt_server().loop.call_later(_POLL_SECONDS, release))
        return
    expire()
    logger.info("The switch has put stock's nodes back.")
    while _installed:
        if (override := _installed.pop()).in_place:
            delattr(override.node, override.attribute)
            if override.hidden is not _ABSENT:
                setattr(override.node, override.attribute, override.hidden)


def _hold_until_answered() -> None:
    """ComfyUI checks a prompt before that enters the queue, and may refuse it."""

    def answered(task: asyncio.Task[Any]) -> None:
        _requests.discard(task)
        release()

    if task := asyncio.current_task():
        _requests.add(task)
        task.add_done_callback(answered)


def _install() -> None:
    """Install the overrides, on top of any other pack's."""
    for name in SWITCHED & stock.NODE_CLASS_MAPPINGS.keys():
        node = stock.NODE_CLASS_MAPPINGS[name]
        own_fingerprint = issubclass(node, io.ComfyNode) and first_real_override(node, "fingerprint_inputs")
        fingerprint = "fingerprint_inputs" if own_fingerprint else "IS_CHANGED"
        for attribute, ours in ((node.FUNCTION, _run), (fingerprint, _fingerprint)):
            if not isinstance(vars(node).get(attribute), _Override) and not inspect.iscoroutinefunction(
                getattr(node, attribute, None)
            ):
                _installed.append(_Override(name, node, attribute, ours))
                setattr(node, attribute, _installed[-1])


def _run(name: str, now: setting.Setting, theirs: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """Run a node under the part of the setting that holds for it."""
    if not queued.is_fingerprinted():
        if name in LOADERS:  # its model would stay tuned in the cache, after the switch has gone off
            return theirs(**inputs)
        if now.forecast or now.precision == MIXED:
            logger.info("%s runs inside another pack's node, so it gets no forecast steps and no mixed.", name)
    return tuned.run(name, queued.for_current_node(), theirs, inputs)


def _fingerprint(name: str, now: setting.Setting, theirs: Callable[..., Any] | None, inputs: dict[str, Any]) -> Any:
    """So that ComfyUI's cache tells on from off."""
    ours = now.fingerprint(name)
    return watching.fingerprint((ours, theirs(**inputs)) if theirs else ours)


def _begin(now: setting.Setting) -> None:
    """Once for a prompt. ComfyUI takes a fingerprint that it finds in a node, which spares it a call for each."""
    if (watch := watching.current()) is None or watch.is_switched:
        return
    watch.is_switched = True
    plain = {override.name for override in _installed if override.is_new and override.in_place}
    fingerprints = {name: now.fingerprint(name) for name in plain}
    for node in get_progress_state().dynprompt.get_original_prompt().values() if not watch.states else ():
        if (value := fingerprints.get(node["class_type"])) and "is_changed" not in node:
            node["is_changed"] = [value]
            watch.fingerprinted.append(node)


def _note_in_pictures(request: dict[str, Any], speed: float | None) -> None:
    """A request that is queued again from the history may hold an earlier run's."""
    extra = request.setdefault("extra_data", {}) if speed else request.get("extra_data")
    if isinstance(extra, dict) and isinstance(texts := extra.get("extra_pnginfo") or {}, dict):
        texts.pop(PICTURE_KEY, None)
        if speed:
            extra["extra_pnginfo"] = {**texts, PICTURE_KEY: {"format": 1, "speed": speed}}
