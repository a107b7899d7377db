"""Which node of which workflow each of our runs belongs to."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from comfy_execution.progress import NodeState, get_progress_state
from comfy_execution.utils import get_executing_context

from ..rocm_ninodes.records.outcome import RunOutcome
from ..rocm_ninodes.workflows.building import sources_of

Prompt = Mapping[str, Any]
_MOST_NODES, _MOST_OUTCOMES = 256, 64
_runs: OrderedDict[str, tuple[str, list[RunOutcome]]] = OrderedDict()
"""By a node's signature: the prompt in which it last ran our code, and how that went."""


def running() -> tuple[str, Prompt, str] | None:
    """The running prompt's id, its nodes, and the id of the current one. None if ComfyUI is used as a library."""
    context, graph = get_executing_context(), get_progress_state().dynprompt
    if context is None or not graph.has_node(context.node_id):
        return None
    return context.prompt_id, graph.get_original_prompt(), graph.get_real_node_id(context.node_id)


def others_are_running(kind: str) -> bool:
    """Whether a node is waiting for something, as an API node does, and needs no node of this kind."""
    if (now := running()) is None:
        return False
    prompt = now[1]
    busy = [key for key, each in get_progress_state().nodes.items() if each["state"] == NodeState.Running]
    sources = (sources_of(prompt, [key]) for key in busy if key in prompt)
    return any(all(prompt[key]["class_type"] != kind for key in each) for each in sources)


def record(outcome: RunOutcome) -> None:
    """Note a run of the current node."""
    if (now := running()) is None:
        return
    prompt_id, prompt, key = now
    before, outcomes = _runs.pop(name := _signature(prompt, key), ("", []))
    _runs[name] = prompt_id, [*(outcomes if before == prompt_id else []), outcome][-_MOST_OUTCOMES:]
    if len(_runs) > _MOST_NODES:
        _runs.popitem(last=False)


def last_run(prompt: Prompt, key: str) -> tuple[str, list[RunOutcome]]:
    """Of a node with these very inputs, which is what ComfyUI's cache would serve."""
    return _runs.get(_signature(prompt, key), ("", []))


def _signature(prompt: Prompt, key: str) -> str:
    nodes = [(each, prompt[each].get("class_type"), prompt[each].get("inputs")) for each in sources_of(prompt, [key])]
    return hashlib.sha256(json.dumps(nodes, default=str).encode()).hexdigest()
