"""Which node of which workflow each of our runs belongs to."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ...rocm_ninodes.records.outcome import RunOutcome
from ...rocm_ninodes.workflows.building import sources_of
from ...rocm_ninodes.workflows.kinds import Prompt
from ...rocm_ninodes.workflows.twins import is_link
from ..host.execution import latest_execution, running_node
from ..setting import Setting

MOST_OUTCOMES, _MOST_REPEATS = 8192, 16


@dataclass
class NodeRun:
    """One node of one prompt, and how our code went in it."""

    prompt_id: str
    key: str
    outcomes: list[RunOutcome] = field(default_factory=list)


class Memory:
    """It is written by ComfyUI's worker and read by its server."""

    def __init__(self) -> None:
        self.has_forgotten = False
        """Until then, a node that it does not know has never run our code."""
        self._executions: OrderedDict[str, list[NodeRun]] = OrderedDict()
        """By signature, the latest last."""
        self._count, self._lock = 0, threading.Lock()

    def add(self, prompt_id: str, key: str, signature: str, outcome: RunOutcome) -> None:
        """Note a run of a node."""
        with self._lock:
            executions = self._executions.setdefault(signature, [])
            self._executions.move_to_end(signature)
            if not executions or (executions[-1].prompt_id, executions[-1].key) != (prompt_id, key):
                executions.append(NodeRun(prompt_id, key))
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

    def find(self, prompt_id: str, key: str, signature: str) -> NodeRun | None:
        """This very node's run in this prompt, or else the latest with its inputs, which ComfyUI's cache serves."""
        with self._lock:
            executions = self._executions.get(signature, [])
            own = [execution for execution in executions if (execution.prompt_id, execution.key) == (prompt_id, key)]
            return (own or executions)[-1] if executions else None


MEMORY = Memory()


def others_are_running(kind: str) -> bool:
    """Whether a node is waiting for something, as an API node does, and needs no node of this kind."""
    if (execution := latest_execution()) is None or (node := running_node()) is None:
        return False
    sources = (sources_of(node.prompt, [key]) for key in execution.nodes_running() if key in node.prompt)
    return any(all(node.prompt[key]["class_type"] != kind for key in source) for source in sources)


def record(outcome: RunOutcome, setting: Setting) -> None:
    """Note a run of the current node."""
    if node := running_node():
        MEMORY.add(node.prompt_id, node.key, signatures(node.prompt, [node.key], setting)[node.key], outcome)


def outcomes_so_far(setting: Setting) -> list[RunOutcome]:
    """Those of the current node's sources."""
    if (node := running_node()) is None:
        return []
    names = signatures(node.prompt, [node.key], setting)
    found = (MEMORY.find(node.prompt_id, key, name) for key, name in names.items())
    return [outcome for earlier in found if earlier for outcome in earlier.outcomes]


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
