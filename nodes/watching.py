"""Following a prompt in which our code runs, from its start to its end, however that comes."""

import logging
import threading
import time
from collections import OrderedDict, defaultdict
from contextlib import ExitStack
from functools import cache
from typing import Any

import comfy.model_management as management
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state
from comfy_execution.utils import get_executing_context

from ..rocm_ninodes.device.awake import staying_awake
from ..rocm_ninodes.hardware import Hardware, describe
from . import host
from .console import Console
from .switch import setting

_MOST_PROMPTS, _POLL_SECONDS = 64, 0.1
_watches: OrderedDict[str, "Watch"] = OrderedDict()


class Watch(ProgressHandler):
    """ComfyUI tells it when each node starts and ends."""

    def __init__(self, registry: Any) -> None:
        super().__init__("rocm_ninodes")
        self.states = registry.nodes
        """ComfyUI's own record of the nodes that it has come to, which it goes on filling."""
        self.fingerprinted: list[dict[str, Any]] = []
        """The nodes in which ComfyUI notes a fingerprint of ours. It has read those before any node starts."""
        self.is_switched = False
        self.on_end = ExitStack()
        self.elapsed: defaultdict[str, float] = defaultdict(float)
        """The seconds of each node. No moment counts twice, although a node may wait while others run."""
        console = Console(registry.prompt_id, registry.dynprompt)
        logging.getLogger().addHandler(console)
        self.on_end.callback(logging.getLogger().removeHandler, console)
        self.logged = console.logged
        self._console: Console | None = console
        self._graph = registry.dynprompt
        self._running = ""
        self._since = time.perf_counter()

    def start_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        self._charge(self._running)
        self._running = node_id
        self.reset()
        if self._console:
            self._console.start(self._graph.get_real_node_id(node_id))

    def finish_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        self._charge(self._running or node_id)
        self._running = ""
        self.reset()

    def _charge(self, node_id: str) -> None:
        now = time.perf_counter()
        if node_id and self._graph:
            self.elapsed[self._graph.get_real_node_id(node_id)] += now - self._since
        self._since = now

    def reset(self) -> None:
        """Leave the prompt as it was queued."""
        while self.fingerprinted:
            self.fingerprinted.pop().pop("is_changed", None)

    def follow(self, prompt_id: str) -> None:
        """In a thread of its own, because ComfyUI tells nobody that a prompt has ended."""
        with self.on_end:
            if setting.current().awake:
                self.on_end.enter_context(staying_awake(_hardware()))
            while host.running_job(prompt_id):
                time.sleep(_POLL_SECONDS)
            self._charge(self._running)  # of a node that has failed
        self._console = self._graph = None


@cache
def _hardware() -> Hardware:
    return describe(management.get_torch_device())


def current() -> Watch | None:
    """Of the running prompt. None if ComfyUI is used as a library."""
    registry = get_progress_state()
    if (watch := _watches.get(registry.prompt_id)) is not None and watch.states is registry.nodes:
        return watch
    if host.running_job(registry.prompt_id) is None:
        return None
    watch = _watches[registry.prompt_id] = Watch(registry)
    if len(_watches) > _MOST_PROMPTS:
        _watches.popitem(last=False)
    add_progress_handler(watch)
    threading.Thread(target=watch.follow, args=[registry.prompt_id], name="rocm-ninodes-watch", daemon=True).start()
    return watch


def find(prompt_id: str) -> Watch | None:
    """Of one of the latest prompts."""
    return _watches.get(prompt_id)


def fingerprint(value: Any) -> Any:
    """For the current node to give ComfyUI's cache. It leaves no trace in the prompt."""
    if (watch := current()) is not None and (context := get_executing_context()) is not None:
        watch.fingerprinted.append(get_progress_state().dynprompt.get_node(context.node_id))
    return value
