"""Taking out a node that only gives text for a person, with the nodes that only show that text."""

from collections.abc import Callable
from typing import Any

from .graph import Graph, Node
from .twins import is_link


def remove_api_node(workflow: dict[str, Any], key: str) -> list[str]:
    """Returns what else has changed. Any other reader of the text gets an empty one."""
    del workflow[key]
    links = {
        other: {name: value[0] for name, value in node["inputs"].items() if is_link(value)}
        for other, node in workflow.items()
    }
    sources = {source for link in links.values() for source in link.values()}
    notes = []
    for reader in (other for other, link in links.items() if key in link.values()):
        if reader not in sources and set(links[reader].values()) == {key}:
            del workflow[reader]
            notes.append(f"so is node {reader}, which showed its text")
            continue
        for name in (name for name, source in links[reader].items() if source == key):
            workflow[reader]["inputs"][name] = ""
            notes.append(f"{name} of node {reader} is now empty")
    return notes


def remove_ui_node(graph: Graph, node: Node, named: Callable[[Node], str]) -> list[str]:
    """Returns what else has changed. Any other reader of the text loses its link."""
    notes = []
    for reader in graph.readers(node):
        if graph.only_shows(reader, node):
            graph.remove(reader)
            notes.append(f"so is {named(reader)}, which showed its text")
        else:
            notes.append(f"{named(reader)} has lost its link from it")
    graph.remove(node)
    return notes
