"""The warnings and errors that ComfyUI logs during one prompt, by node. An artist never sees its console."""

import logging
from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from typing import Any

import folder_paths

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.report.account import Logged
from ...rocm_ninodes.workflows.kinds import TypedPrompt
from ..host.catalog import kind_of
from ..host.execution import Execution, running_node
from ..host.loras import is_failed_merge, matches_nothing
from ..host.needs import LORA_NOTICES
from ..host.server import notify, running_job
from ..setting import Setting
from . import history

MOST_LINES = 3
MOST_LETTERS = 200
_MOST_NODES = 256
_REMEDY = "Choose one that was made for this model."
_UNMATCHED = 'A LoRA in "{title}" changed nothing, because no part of it fits the model. ' + _REMEDY
_UNMERGED = 'A LoRA in "{title}" could not be merged with the model. ' + _REMEDY
_UNMERGED_OR_EARLIER = 'A LoRA in "{title}", or in a node before it, could not be merged with the model. ' + _REMEDY
_remembered: OrderedDict[str, Logged] = OrderedDict()
"""By signature. A node that ComfyUI serves from its cache logs nothing, and its result is no better than it was."""


class Console(logging.Handler):
    """A handler for the root logger."""

    def __init__(self, execution: Execution, setting: Setting) -> None:
        super().__init__(logging.WARNING)
        self._prompt_id = execution.prompt_id
        self._nodes = execution.prompt
        self._setting = setting
        self._started: set[str] = set()
        self._merging: set[str] = set()
        """The nodes in which a merge has failed. It may fail again for each weight, at each step."""
        self._told: set[str] = set()
        self.logged: dict[str, Logged] = {}
        if _remembered:
            self.logged = {key: _remembered[name] for key, name in self._signatures.items() if name in _remembered}

    @cached_property
    def _signatures(self) -> dict[str, str]:
        return history.signatures(self._nodes, self._nodes, self._setting)

    @cached_property
    def _prompt(self) -> TypedPrompt:
        return TypedPrompt(self._nodes, kind_of)

    def start(self, key: str) -> None:
        """Forget what a node logged in an earlier run, and tell of a faulty LoRA that it gets from the cache."""
        if key not in self._started and key in self.logged:
            del self.logged[key]
            _remembered.pop(self._signatures[key], None)
        self._started.add(key)
        if untold := {source for source, logged in self.logged.items() if logged.fault} - self._told:
            for source in untold & self._prompt.surely_needed([key]):
                self._tell(source)

    def emit(self, record: logging.LogRecord) -> None:
        node = running_node()
        if node is None or node.prompt_id != self._prompt_id or record.name == logger.name:
            return
        try:
            self._note(node.key, record)
        except Exception:  # as in any handler, a malformed message must not stop the code that logs it
            self.handleError(record)

    def _note(self, key: str, record: logging.LogRecord) -> None:
        before = self.logged.get(key, Logged())
        lines = dict.fromkeys([*before.lines, record.getMessage().strip()[:MOST_LETTERS]])
        self._keep(key, count=before.count + 1, lines=tuple(lines)[:MOST_LINES])
        if LORA_NOTICES.lack:
            return
        if matches_nothing(record):
            self._blame(key, _UNMATCHED)
        elif is_failed_merge(record) and key not in self._merging:
            self._merging.add(key)
            nearest, *earlier = self._loras_before(key) or [key]  # the nearest one's signature covers all
            self._blame(nearest, _UNMERGED_OR_EARLIER if earlier else _UNMERGED)

    def _loras_before(self, key: str) -> list[str]:
        """The nodes on the way to this one that name a LoRA's file, the nearest first."""
        files = folder_paths.get_filename_list("loras")
        sources = self._prompt.upstream(key, "MODEL", "GUIDER", "CLIP")
        return [each for each in sources if any(map(files.count, self._prompt.nodes[each].get("inputs", {}).values()))]

    def _blame(self, key: str, fault: str) -> None:
        self._keep(key, fault=fault)
        self._tell(key)

    def _keep(self, key: str, **changes: Any) -> None:
        self.logged[key] = replace(self.logged.get(key, Logged()), **changes)
        _remembered[self._signatures[key]] = self.logged[key]
        _remembered.move_to_end(self._signatures[key])
        if len(_remembered) > _MOST_NODES:
            _remembered.popitem(last=False)

    def _tell(self, key: str) -> None:
        self._told.add(key)
        workflow = job.workflow_id if (job := running_job(self._prompt_id)) else None
        text = self.logged[key].fault.format(title=self._prompt.title(key))
        notify({"text": text, "culprit": key, "prompt": self._prompt_id, "workflow": workflow})
