"""Which node of which workflow each of our runs belongs to."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..rocm_ninodes.outcome import RunOutcome
from ..rocm_ninodes.workflows.twins import is_link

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


def sources_of(prompt: Prompt, keys: Iterable[str]) -> list[str]:
    """These nodes and all that feed them, each after its sources."""
    found: dict[str, None] = {}
    seen, waiting = set(), [(key, False) for key in reversed(list(keys))]
    while waiting:
        key, ready = waiting.pop()
        if ready:
            found[key] = None
        elif key in prompt and key not in seen:
            seen.add(key)
            links = [value[0] for value in prompt[key].get("inputs", {}).values() if is_link(value)]
            waiting += [(key, True), *((source, False) for source in reversed(links))]
    return list(found)


def _signature(prompt: Prompt, key: str) -> str:
    nodes = [(each, prompt[each].get("class_type"), prompt[each].get("inputs")) for each in sources_of(prompt, [key])]
    return hashlib.sha256(json.dumps(nodes, default=str).encode()).hexdigest()
