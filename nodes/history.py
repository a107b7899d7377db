"""Which node of which workflow each of our runs belongs to."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_execution.progress import NodeState, get_progress_state
from comfy_execution.utils import get_executing_context

from ..rocm_ninodes.records.outcome import RunOutcome
from ..rocm_ninodes.workflows.building import sources_of
from ..rocm_ninodes.workflows.kinds import Prompt
from ..rocm_ninodes.workflows.twins import is_link
from .host import running_job
from .switch.queued import in_force
from .switch.setting import Setting

MOST_OUTCOMES, _MOST_REPEATS = 8192, 16


@dataclass
class Execution:
    """One node of one prompt, and how our code went in it."""

    prompt_id: str
    key: str
    outcomes: list[RunOutcome] = field(default_factory=list)


class Memory:
    """It is written by ComfyUI's worker and read by its server."""

    def __init__(self) -> None:
        self.has_forgotten = False
        """Until then, a node that it does not know has never run our code."""
        self._executions: OrderedDict[str, list[Execution]] = OrderedDict()
        """By signature, the latest last."""
        self._count, self._lock = 0, threading.Lock()

    def add(self, prompt_id: str, key: str, signature: str, outcome: RunOutcome) -> None:
        """Note a run of a node."""
        with self._lock:
            executions = self._executions.setdefault(signature, [])
            self._executions.move_to_end(signature)
            if not executions or (executions[-1].prompt_id, executions[-1].key) != (prompt_id, key):
                executions.append(Execution(prompt_id, key))
                if len(executions) > _MOST_REPEATS:
                    self._count -= len(executions.pop(0).outcomes)
            executions[-1].outcomes.append(replace(outcome, candidates={}))
            self._count += 1
            while self._count > MOST_OUTCOMES and self._forget_oldest(prompt_id):
                self.has_forgotten = True

    def _forget_oldest(self, running_id: str) -> bool:
        signature, executions = next(iter(self._executions.items()))
        if executions[0].prompt_id == running_id:
            return False
        self._count -= len(executions.pop(0).outcomes)
        if not executions:
            del self._executions[signature]
        return True

    def find(self, prompt_id: str, key: str, signature: str) -> Execution | None:
        """This very node's run in this prompt, or else the latest with its inputs, which ComfyUI's cache serves."""
        with self._lock:
            executions = self._executions.get(signature, [])
            own = [execution for execution in executions if (execution.prompt_id, execution.key) == (prompt_id, key)]
            return (own or executions)[-1] if executions else None


MEMORY = Memory()


def running() -> tuple[str, Prompt, str] | None:
    """The running prompt's id, its nodes, and the id of the current one. None if ComfyUI is used as a library."""
    context, graph = get_executing_context(), get_progress_state().dynprompt
    if context is None or not graph.has_node(context.node_id):
        return None
    return context.prompt_id, graph.get_original_prompt(), graph.get_real_node_id(context.node_id)


def requested_outputs(prompt_id: str) -> list[str]:
    """The output nodes that a running prompt is to run."""
    return list(job[4]) if (job := running_job(prompt_id)) else []


def workflow_id(job: Sequence[Any] | None) -> Any:
    """The editor's id of the workflow that an item of ComfyUI's queue was made from, or None."""
    texts = job[3].get("extra_pnginfo") if job else None
    workflow = texts.get("workflow") if isinstance(texts, dict) else None
    return workflow.get("id") if isinstance(workflow, dict) else None


def others_are_running(kind: str) -> bool:
    """Whether a node is waiting for something, as an API node does, and needs no node of this kind."""
    if (now := running()) is None:
        return False
    prompt = now[1]
    busy = [key for key, node in get_progress_state().nodes.items() if node["state"] == NodeState.Running]
    sources = (sources_of(prompt, [key]) for key in busy if key in prompt)
    return any(all(prompt[key]["class_type"] != kind for key in source) for source in sources)


def record(outcome: RunOutcome) -> None:
    """Note a run of the current node."""
    if (now := running()) is not None:
        prompt_id, prompt, key = now
        MEMORY.add(prompt_id, key, signatures(prompt, [key], in_force())[key], outcome)


def outcomes_so_far() -> list[RunOutcome]:
    """Of the current node's sources."""
    if (now := running()) is None:
        return []
    prompt_id, prompt, current = now
    found = (MEMORY.find(prompt_id, key, name) for key, name in signatures(prompt, [current], in_force()).items())
    return [outcome for execution in found if execution for outcome in execution.outcomes]


def signatures(prompt: Prompt, keys: Iterable[str], setting: Setting) -> dict[str, str]:
    """For these nodes and their sources. As in ComfyUI's cache, inputs and the setting count, and ids do not."""
    found: dict[str, str] = {}
    for key in sources_of(prompt, keys):
        inputs = {
            name: [found.get(value[0]), value[1]] if is_link(value) else value
            for name, value in prompt[key].get("inputs", {}).items()
        }
        name = prompt[key].get("class_type")
        text = json.dumps([name, setting.fingerprint(name), sorted(inputs.items())], default=str)
        found[key] = hashlib.sha256(text.encode()).hexdigest()
    return found
