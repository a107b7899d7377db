"""Writing the nodes of an API-format workflow."""

import json
from typing import Any

from .twins import is_link


def node(kind: str, **inputs: Any) -> dict[str, Any]:
    """An API-format node."""
    return {"class_type": kind, "inputs": inputs}


def instrument(kind: str, **inputs: Any) -> dict[str, Any]:
    """A node of the probe, which takes its settings as JSON."""
    links = {name: value for name, value in inputs.items() if is_link(value)}
    spec = {name: value for name, value in inputs.items() if name not in links} | {"links": list(links)}
    numbered = {f"in{index}": link for index, link in enumerate(links.values())}
    return node(f"NinodesProbe{kind}", spec=json.dumps(spec), **numbered)
