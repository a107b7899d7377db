"""The values with which a UI-format workflow's nodes would run.

A widget's own value does not count where a link feeds it: from a subgraph's input, a primitive node or a switch.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from rocm_ninodes.workflows.graph import Graph, Node, graphs_in

_SUBGRAPH_INPUTS = -10
"""The id at which a link from a subgraph's input starts."""
_WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")


class Scope:
    """The top level, or one use of a subgraph. `given` has the values of that one's inputs, by slot."""

    def __init__(self, graph: Graph, subgraphs: Mapping[str, Graph], given: Mapping[int, Any]) -> None:
        self._graph, self._subgraphs, self._given = graph, subgraphs, given
        self._nodes = {node.get("id"): node for node in graph.nodes}

    def nodes(self) -> Iterator[tuple["Scope", Node]]:
        """At any depth, without those that are muted or bypassed."""
        for node in (node for node in self._graph.nodes if not node.get("mode")):
            if subgraph := self._subgraphs.get(node["type"]):
                yield from Scope(subgraph, self._subgraphs, self._inputs(node, subgraph)).nodes()
            else:
                yield self, node

    def value(self, node: Node, name: str, place: int) -> Any:
        """Of the widget with this name, which is saved at this place. A link that cannot be followed leaves its own."""
        linked = self._linked(node, name)
        return linked if linked is not None else next(iter((node.get("widgets_values") or [])[place:]), None)

    def _inputs(self, node: Node, subgraph: Graph) -> dict[int, Any]:
        ports = list(enumerate(subgraph.data.get("inputs") or ()))
        widgets = [slot for slot, port in ports if port["type"] in _WIDGET_TYPES]
        values = node.get("widgets_values") or []
        given = dict(zip(widgets, values, strict=True)) if len(values) == len(widgets) else {}
        return given | {slot: found for slot, port in ports if (found := self._linked(node, port["name"])) is not None}

    def _linked(self, node: Node, name: str) -> Any:
        key = next((socket.get("link") for socket in node.get("inputs") or () if socket["name"] == name), None)
        if key is None or (origin := self._graph.origin(key)) is None:
            return None
        if origin == _SUBGRAPH_INPUTS:
            return self._given.get(self._graph.origin_slot(key))
        source = self._nodes.get(origin, {"type": ""})
        if source["type"] == "ComfySwitchNode":
            return self._linked(source, "on_true" if self.value(source, "switch", 0) else "on_false")
        return self.value(source, "value", 0) if source["type"].startswith("Primitive") else None


def running_nodes(workflow: dict[str, Any]) -> list[tuple[Scope, Node]]:
    """Each with the scope that knows its values."""
    top, *subgraphs = graphs_in(workflow)
    return list(Scope(top, {graph.data["id"]: graph for graph in subgraphs}, {}).nodes())
