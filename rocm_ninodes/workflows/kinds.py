"""An API-format workflow, read with what a running ComfyUI knows of each kind of node."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .twins import is_link

Prompt = Mapping[str, Any]
STOCK_PACK, OUR_PACK, OTHER_PACK = "stock", "ours", "other"


@dataclass(frozen=True)
class Kind:
    """A node class."""

    title: str
    pack: str = STOCK_PACK
    outputs: tuple[str, ...] = ()
    """The type of each."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The type of each, by name."""
    is_output: bool = False
    lazy: frozenset[str] = frozenset()
    """The inputs whose sources run only if it asks for them."""
    paid: bool = False
    """Whether each run calls a paid service."""


Catalog = Callable[[str], Kind | None]
"""By a node's `class_type`. None if it is not installed."""


class TypedPrompt:
    """A prompt whose nodes are all installed."""

    def __init__(self, nodes: Prompt, catalog: Catalog) -> None:
        """Raises UnreadableError."""
        self.nodes = nodes
        self.kinds: dict[str, Kind] = {}
        self.links: dict[str, dict[str, list[Any]]] = {}
        known: dict[str, Kind | None] = {}
        for key, node in nodes.items():
            if not isinstance(node, dict) or not isinstance(node.get("inputs", {}), dict):
                raise UnreadableError(f"node {key} is malformed")
            if not isinstance(name := node.get("class_type"), str):
                raise UnreadableError(f"node {key} has no type")
            if name not in known:
                known[name] = catalog(name)
            if (kind := known[name]) is None:
                raise UnreadableError(f"node {key} is a {name}, which is not installed")
            self.kinds[key] = kind
            links = {name: value for name, value in node.get("inputs", {}).items() if is_link(value)}
            self.links[key] = {name: link for name, link in links.items() if link[0] in nodes}

    def name(self, key: str) -> str:
        """A node's `class_type`."""
        return str(self.nodes[key]["class_type"])

    def title(self, key: str) -> str:
        """What the editor calls a node, with its id if another has the same title."""
        return self._titles[key]

    @cached_property
    def _titles(self) -> dict[str, str]:
        titles = {}
        for key, node in self.nodes.items():
            own = meta.get("title") if isinstance(meta := node.get("_meta"), dict) else None
            titles[key] = str(own or self.kinds[key].title)
        counts = Counter(titles.values())
        return {key: title if counts[title] == 1 else f"{title} #{key}" for key, title in titles.items()}

    def carries(self, link: list[Any]) -> str:
        """The type of the output at which a link starts, or ""."""
        outputs = self.kinds[link[0]].outputs
        return outputs[link[1]] if 0 <= link[1] < len(outputs) else ""

    def takes(self, key: str, *types: str) -> dict[str, list[Any]]:
        """A node's links of these types, by input. Either end may tell, since a switch's sockets take any type."""
        declared, links = self.kinds[key].inputs, self.links[key].items()
        return {name: link for name, link in links if self.carries(link) in types or declared.get(name) in types}

    def gives(self, key: str, *types: str) -> bool:
        """Whether a node has an output of one of these types."""
        return any(output in types for output in self.kinds[key].outputs)

    def surely_needed(self, outputs: Iterable[str]) -> set[str]:
        """These nodes, and those that feed them through inputs that are not lazy."""
        found = [key for key in outputs if key in self.nodes]
        for key in found:
            eager = {link[0] for name, link in self.links[key].items() if name not in self.kinds[key].lazy}
            found += eager.difference(found)
        return set(found)

    def upstream(self, key: str, *types: str) -> list[str]:
        """The nodes that a node's inputs of these types have come through, the nearest first."""
        found = [key]
        for node in found:
            switched = ("*", "COMFY_MATCHTYPE_V3") if node != key else ()  # a switch passes on any type
            sources = dict.fromkeys(link[0] for link in self.takes(node, *types, *switched).values())
            found += [source for source in sources if source not in found]
        return found[1:]

    def samples(self, key: str) -> bool:
        """Whether a node makes a latent or a picture with a model."""
        makes = self.gives(key, "LATENT", "IMAGE") and not self.gives(key, "MODEL", "CONDITIONING")
        return makes and bool(self.takes(key, "MODEL", "GUIDER"))

    def codes(self, key: str) -> bool:
        """Whether a node turns a latent into pixels, or pixels into a latent."""
        decodes = self.takes(key, "LATENT") and self.gives(key, "IMAGE")
        return bool(decodes or (self.takes(key, "IMAGE") and self.takes(key, "VAE") and self.gives(key, "LATENT")))


class UnreadableError(ValueError):
    """The message is the reason, as a phrase."""
