"""Writing the nodes of an API-format workflow, and following its links."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .twins import is_link


def node(kind: str, **inputs: Any) -> dict[str, Any]:
    """An API-format node."""
    return {"class_type": kind, "inputs": inputs}


def probe_node(kind: str, **inputs: Any) -> dict[str, Any]:
    """A node of the probe, which takes its settings as JSON."""
    links = {name: value for name, value in inputs.items() if is_link(value)}
    spec = {name: value for name, value in inputs.items() if name not in links} | {"links": list(links)}
    numbered = {f"in{index}": link for index, link in enumerate(links.values())}
    return node(f"NinodesProbe{kind}", spec=json.dumps(spec), **numbered)


def sources_of(prompt: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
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
