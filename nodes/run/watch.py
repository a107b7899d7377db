"""Following one execution of a prompt, from its start to its end, however that comes."""

import logging
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import comfy.model_management as management

from ...rocm_ninodes.device.awake import staying_awake
from ...rocm_ninodes.hardware import Hardware, describe
from .. import setting
from ..host.execution import FINGERPRINT, Execution
from ..host.server import running_job
from ..resume.keeper import keeper_for
from .console import Console

_POLL_SECONDS = 0.1


class Watch:
    """What happens in one execution: which nodes run, for how long, and what they log. It listens from its making."""

    def __init__(self, execution: Execution, queued_with: setting.Setting) -> None:
        self.execution: Execution | None = execution
        """None once it has ended, because its graph may hold models and pictures."""
        self.reached = execution.nodes_reached()
        self.elapsed: defaultdict[str, float] = defaultdict(float)
        """The seconds of each node. No moment counts twice, although a node may wait while others run."""
        self._console: Console | None = Console(execution, queued_with)
        self.logged = self._console.logged
        self.fingerprinted: list[dict[str, Any]] = []
        """The nodes in which a fingerprint of ours is noted. ComfyUI has read those before any node starts."""
        self.on_end = ExitStack()
        self.keeper = keeper_for(execution.prompt_id, queued_with.on)
        """What saves the prompt for resuming. None once it has ended."""
        if self.keeper:
            self.on_end.callback(self.keeper.end)
        self._running = ""
        self._since = time.perf_counter()
        execution.listen("rocm_ninodes", self._node_starts, self._node_ends)
        logging.getLogger().addHandler(self._console)
        self.on_end.callback(logging.getLogger().removeHandler, self._console)
        waiting = partial(self._wait_for_the_end, execution.prompt_id)
        threading.Thread(target=waiting, name="rocm-ninodes-watch", daemon=True).start()

    def _node_starts(self, key: str) -> None:
        self._turn_to(key)
        if self._console:
            self._console.start(key)

    def _node_ends(self, key: str) -> None:
        self._running = self._running or key
        self._turn_to("")

    def _turn_to(self, key: str) -> None:
        """Charge the time so far to the node that ran, and leave the prompt as it was queued."""
        now = time.perf_counter()
        if self._running:
            self.elapsed[self._running] += now - self._since
        self._running = key
        self._since = now
        while self.fingerprinted:
            self.fingerprinted.pop().pop(FINGERPRINT, None)

    def _wait_for_the_end(self, prompt_id: str) -> None:
        """ComfyUI tells nobody that a prompt has ended."""
        with self.on_end:
            if setting.current().awake:
                self.on_end.enter_context(staying_awake(_hardware()))
            while running_job(prompt_id):
                if self.keeper:
                    self.keeper.tick()
                time.sleep(_POLL_SECONDS)
            self._turn_to("")  # from a node that has failed
        self.execution = self._console = self.keeper = None


@cache
def _hardware() -> Hardware:
    return describe(management.get_torch_device())
