"""Telling by its sockets that a node of another pack samples."""

from collections.abc import Collection, Iterator
from typing import Any

from .files import is_api_format
from .graph import graphs_in
from .twins import PREFIX, WIDGETS, is_link

_TUNE = f"{PREFIX}TuneModel"


def foreign_samplers(workflow: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The id and the type of each, unless its model comes straight from ROCm Tune Model."""
    if is_api_format(workflow):
        for key, node in workflow.items():
            links = {name: value[0] for name, value in node["inputs"].items() if is_link(value)}
            seeded = any(word in name for name in node["inputs"] for word in ("seed", "noise", "sigmas"))
            tuned = workflow.get(links.get("model", ""), {}).get("class_type") == _TUNE
            if seeded and "class_type" in node and _samples(node["class_type"], links) and not tuned:
                yield key, node["class_type"]
        return
    subgraphs = {graph.data.get("id") for graph in graphs_in(workflow)}
    for graph in graphs_in(workflow):
        tunes = [each["id"] for each in graph.nodes if each.get("type") == _TUNE]
        for node in (each for each in graph.nodes if each.get("type") not in subgraphs):
            inputs = {each["name"]: each["link"] for each in node.get("inputs") or () if each.get("link") is not None}
            makes = any(each.get("type") in ("LATENT", "IMAGE") for each in node.get("outputs") or ())
            prompts = any(each.get("type") == "CONDITIONING" for each in node.get("outputs") or ())
            tuned = graph.origin(inputs.get("model")) in tunes
            if makes and not prompts and _samples(str(node["type"]), inputs) and not tuned:
                yield node["id"], node["type"]


def _samples(kind: str, linked: Collection[str]) -> bool:
    guided = "guider" in linked or ("model" in linked and "positive" in linked)
    return guided and kind.removeprefix(PREFIX) not in WIDGETS
