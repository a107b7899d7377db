"""Editing one graph of a UI-format workflow: the top level, or a subgraph's definition."""

from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]
_LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")


def graphs_in(workflow: dict[str, Any]) -> Iterator["Graph"]:
    """The workflow's own graph, then its subgraphs' at any depth."""
    yield Graph(workflow)
    for subgraph in (workflow.get("definitions") or {}).get("subgraphs") or ():
        yield from graphs_in(subgraph)


class Graph:
    """A link is a list of _LINK_FIELDS at the top level of most files, and a dict of them elsewhere."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    @property
    def nodes(self) -> list[Node]:
        """A copy of the list, so that a loop may remove nodes."""
        return list(self.data.get("nodes") or ())

    def keep_inputs(self, node: Node, names: dict[str, str]) -> list[str]:
        """Rename a node's inputs and drop the others. Returns the dropped ones that were connected."""
        inputs = node.get("inputs") or []
        cut = [socket for socket in inputs if socket["name"] not in names and socket.get("link") is not None]
        for socket in cut:
            self._remove_link(socket["link"])
        inputs[:] = [socket for socket in inputs if socket["name"] in names]
        for slot, socket in enumerate(inputs):
            if names[socket["name"]] != socket["name"]:
                socket.pop("localized_name", None)
                socket["name"] = names[socket["name"]]
                socket.get("widget", {})["name"] = socket["name"]
            if (link := self._link(socket.get("link"))) is not None:
                _set(link, "target_slot", slot)
        return [socket["name"] for socket in cut]

    def keep_outputs(self, node: Node, count: int) -> None:
        """Drop a node's later outputs, with their links."""
        outputs = node.get("outputs") or []
        for output in outputs[count:]:
            for key in list(output.get("links") or ()):
                self._remove_link(key)
        del outputs[count:]

    def bypass(self, node: Node, name: str) -> None:
        """Remove a node, and feed whatever it fed from the source of its input `name`."""
        self.keep_inputs(node, {name: name})
        source = next((self._link(socket.get("link")) for socket in node.get("inputs") or ()), None)
        for link in [link for link in self._links() if _get(link, "origin_id") == node["id"]]:
            if source is None:
                self._remove_link(_get(link, "id"))
                continue
            for field in ("origin_id", "origin_slot"):
                _set(link, field, _get(source, field))
            for listed in self._link_lists():
                if _get(source, "id") in listed:
                    listed.append(_get(link, "id"))
        if source is not None:
            self._remove_link(_get(source, "id"))
        self.data["nodes"].remove(node)

    def remove(self, node: Node) -> None:
        """Remove a node with its links."""
        self.keep_inputs(node, {})
        self.keep_outputs(node, 0)
        self.data["nodes"].remove(node)

    def readers(self, node: Node) -> list[Node]:
        """The nodes that a node feeds."""
        targets = [_get(link, "target_id") for link in self._links() if _get(link, "origin_id") == node["id"]]
        return [node for node in self.nodes if node["id"] in targets]

    def only_shows(self, reader: Node, source: Node) -> bool:
        """Whether a node takes nothing but what `source` gives, and feeds nothing."""
        origins = [_get(link, "origin_id") for link in self._links() if _get(link, "target_id") == reader["id"]]
        feeds = any(_get(link, "origin_id") == reader["id"] for link in self._links())
        return not feeds and all(origin == source["id"] for origin in origins)

    def origin(self, key: object) -> Any:
        """The id of the node at which a link starts, or None."""
        return (link := self._link(key)) and _get(link, "origin_id")

    def origin_slot(self, key: object) -> int:
        """The output at which a link starts."""
        return int(_get(self._link(key), "origin_slot"))

    def _links(self) -> list[Any]:
        return [link for link in self.data.get("links") or () if link]

    def _link(self, key: object) -> Any:
        return next((link for link in self._links() if _get(link, "id") == key), None)

    def _link_lists(self) -> Iterator[list[Any]]:
        """Every list of link ids: in the nodes' outputs, and in a subgraph's own inputs and outputs."""
        for node in self.nodes:
            yield from (output.get("links") or [] for output in node.get("outputs") or ())
        yield from (port.get("linkIds") or [] for side in ("inputs", "outputs") for port in self.data.get(side) or ())

    def _remove_link(self, key: object) -> None:
        self.data["links"] = [link for link in self._links() if _get(link, "id") != key]
        for listed in self._link_lists():
            listed[:] = [other for other in listed if other != key]
        for node in self.nodes:
            for socket in node.get("inputs") or ():
                if socket.get("link") == key:
                    socket["link"] = None


def _get(link: Any, field: str) -> Any:
    return link[field if isinstance(link, dict) else _LINK_FIELDS.index(field)]


def _set(link: Any, field: str, value: object) -> None:
    link[field if isinstance(link, dict) else _LINK_FIELDS.index(field)] = value
