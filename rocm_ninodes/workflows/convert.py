"""Swapping stock nodes for ours and back, and bringing the earlier pack's nodes along."""

import copy
import itertools
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import NinodesError
from ..text import opened, read_bytes, write_atomically
from .files import document_of, is_api_format, places
from .graph import Graph, Node, graphs_in
from .legacy import CHOICES, LEGACY, ONLY_DISPLAY, WITHOUT_SUCCESSOR, Successor, successor_of
from .media import PNG, with_workflows
from .removal import remove_api_node, remove_ui_node
from .twins import OWN_DEFAULTS, PASS_THROUGH, PREFIX, REPORT, SAMPLERS, WIDGETS, is_link

_MAX_PNG = 512 << 20
OTHER_MEDIA = (".webp", ".exr", ".svg", ".webm", ".mkv", ".mp4")
_PACK_PROPERTIES = ("cnr_id", "aux_id", "ver")
"""They tell ComfyUI-Manager which pack a node comes from. "Node name for S&R" stays: file name patterns use it."""
_NAMED = "widgets_values_named"
"""From 1.49 the frontend saves a node's values by name too, and it restores these in place of the list."""
_NOW_IN_FP32 = "It now really samples in fp32, which is several times slower. Set precision to auto for speed"
Choice = Callable[[Graph, Node], bool]


@dataclass
class Conversion:
    """A converted workflow, and a line for each thing that was changed or could not be."""

    workflow: dict[str, Any]
    changes: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    earlier: Path | None = None
    """Where the file that the output has replaced is kept."""
    swapped: list[str] = field(default_factory=list)
    """The new type of each node that was swapped."""
    lost: list[str] = field(default_factory=list)
    """Those of the changes that have removed a node, dropped a value or slowed a sampler."""

    title_of: Callable[[str], str] | None = None
    """By a node's type. With it, the lines are for the editor, and name nodes as its canvas does."""

    def note(self, where: str, old: str, new: str, dropped: list[str], is_slowed: bool = False) -> None:
        """Record a swap. A sampler of the earlier pack `is_slowed` if its setting of fp32 now takes effect."""
        swap = f"{where} is now {self.title_of(new)}" if self.title_of else f"{where}: {old} -> {new}"
        without = f", without {', '.join(dropped)}" if dropped else ""
        self.changes.append(swap + without + (f". {_NOW_IN_FP32}" if is_slowed else ""))
        self.swapped.append(new)
        if dropped or is_slowed:
            self.lost.append(self.changes[-1])

    def note_removal(self, where: str, old: str, consequences: Sequence[str] = ()) -> None:
        """Record that a node is gone."""
        removal = f"{where} is removed" if self.title_of else f"{where}: {old} removed"
        self.changes.append("; ".join([removal, *consequences]))
        self.lost.append(self.changes[-1])

    def named(self, graph: Graph, node: Node) -> str:
        """A node of the UI format."""
        name = (
            f'"{node.get("title") or self.title_of(str(node.get("type")))}"'
            if self.title_of
            else f"node {node.get('id')}"
        )
        return f"{name} in {graph.data['name']}" if graph.data.get("name") else name


def convert(
    workflow: dict[str, Any],
    *,
    to_stock: bool = False,
    only: Choice | None = None,
    title_of: Callable[[str], str] | None = None,
) -> Conversion:
    """A workflow in either format with our nodes, or with `to_stock` with none of ours. The argument is unchanged.

    In the UI format, `only` picks the nodes to convert.
    """
    try:
        result = Conversion(copy.deepcopy(workflow), title_of=title_of)
        if is_api_format(workflow):
            for key in (key for key in workflow if key in result.workflow):
                _convert_api_node(result, key, to_stock)
        else:
            for graph in graphs_in(result.workflow):
                for node in (node for node in graph.nodes if only is None or only(graph, node)):
                    if any(node is present for present in graph.data["nodes"]):  # it may have gone with its source
                        _convert_ui_node(result, graph, node, to_stock)
            if only is None and (workflow.get("extra") or {}).get("groupNodes"):
                result.left.append("group nodes: convert them to subgraphs in ComfyUI first")
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise NinodesError(f"The workflow is damaged: a node or link in it is malformed ({error!r}).") from error
    return result


def convert_file(source: Path, target: Path, *, to_stock: bool = False) -> Conversion:
    """Convert a file. JSON keeps all else that it holds. A picture gives its workflow, or a PNG if both are PNGs."""
    with opened(source) as file:
        document, is_picture = document_of(file, source.name)
    if os.path.exists(target) and os.path.samefile(source, target):
        raise NinodesError(f"{target} is the input itself. Give another name after -o.")
    root, results = [document], []
    for workflow, replace in places(root):
        results.append(convert(workflow, to_stock=to_stock))
        replace(results[-1].workflow)
    # The API format only repeats what the UI format says.
    shown = [result for result in results if not is_api_format(result.workflow)] or results
    result = Conversion(shown[0].workflow)
    for part in shown:
        for name in ("changes", "left", "swapped", "lost"):
            getattr(result, name).extend(getattr(part, name))

    if target.suffix.lower() == ".png":
        if not is_picture or not (data := read_bytes(source, _MAX_PNG, "a PNG that is written again")).startswith(PNG):
            raise NinodesError(f"{source.name} is not a PNG, so the output cannot be one. End its name in .json.")
        output = with_workflows(data, source.name, root[0])
    elif target.suffix.lower() in OTHER_MEDIA:
        raise NinodesError(f"Only JSON and PNG can be written, not {target.suffix}. End the name in .json.")
    else:
        text = json.dumps(result.workflow if is_picture else root[0], indent=2, ensure_ascii=False)
        output = (text + "\n").encode(errors="backslashreplace")
    try:
        if os.path.isfile(target) and not (target.stat().st_size == len(output) and target.read_bytes() == output):
            names = (target.with_name(f"{target.name}.{number}.old") for number in itertools.count(1))
            result.earlier = Path(shutil.copy2(target, next(name for name in names if not os.path.lexists(name))))
        write_atomically(target, output)
    except OSError as error:
        raise NinodesError(f"{target} cannot be written: {error.strerror}.") from error
    return result


def upgrade_api_node(node: dict[str, Any]) -> list[str] | None:
    """Turn an old pack's API-format node into its successor. Returns the inputs dropped, or None for other nodes."""
    inputs = node["inputs"]
    if (successor := successor_of(node["class_type"], "clip" in inputs)) is None:
        return None
    node["class_type"], node["inputs"] = successor.node, _carry(successor, inputs)
    node["inputs"].pop("control_after_generate", None)
    return [name for name in inputs if name not in successor.carried]


def _carry(successor: Successor, old: dict[str, Any]) -> dict[str, Any]:
    values = {name: old[name] for name in successor.carried if name in old}
    for name in CHOICES.keys() & successor.carried.keys():
        if values.get(name) not in CHOICES[name] and not is_link(values.get(name)):
            values[name] = CHOICES[name][0]
    return {successor.carried[name]: value for name, value in values.items()}


def _twin(kind: str, to_stock: bool) -> tuple[str, str]:
    """The stock id of a node that has a twin ("" if not), and the id that the node is to have."""
    stock = kind.removeprefix(PREFIX)
    return (stock, stock if to_stock else PREFIX + stock) if stock in WIDGETS else ("", kind)


def _note_leftover(result: Conversion, where: str, kind: str, to_stock: bool) -> None:
    if kind in WITHOUT_SUCCESSOR or (to_stock and kind.startswith(PREFIX)):
        result.left.append(f"{where if result.title_of else f'{where}: {kind}'} has no counterpart")


def _convert_api_node(result: Conversion, key: str, to_stock: bool) -> None:
    node, where = result.workflow[key], f"node {key}"
    if (old := node.get("class_type")) is None:
        title = (node.get("_meta") or {}).get("title")
        named = f'"{title}"' if title else "it"
        result.left.append(f"{where}: {named} has no type, because its pack was missing when the file was exported")
        return
    if to_stock and is_link(source := node["inputs"].get(PASS_THROUGH.get(old))):
        del result.workflow[key]
        for inputs in (other["inputs"] for other in result.workflow.values()):
            inputs.update({name: list(source) for name, value in inputs.items() if value == [key, 0]})
        result.note_removal(where, old)
        return
    if old in ONLY_DISPLAY or (to_stock and old in (REPORT, *PASS_THROUGH)):
        result.note_removal(where, old, remove_api_node(result.workflow, key))
        return
    dropped = upgrade_api_node(node) or []
    stock, node["class_type"] = _twin(node["class_type"], to_stock)
    for name in WIDGETS[stock][1] if stock and to_stock else ():
        if (value := node["inputs"].pop(name, OWN_DEFAULTS[name])) != OWN_DEFAULTS[name]:
            dropped.append(f"{name} = {value}")
    if node["class_type"] != old:
        result.note(where, old, node["class_type"], dropped, not to_stock and _is_slowed(old, stock, node["inputs"]))
    _note_leftover(result, where, node["class_type"], to_stock)


def _convert_ui_node(result: Conversion, graph: Graph, node: Node, to_stock: bool) -> None:
    old, inputs = str(node.get("type")), node.get("inputs") or []
    where = result.named(graph, node)
    if to_stock and old in PASS_THROUGH:
        graph.bypass(node, PASS_THROUGH[old])
        result.note_removal(where, old)
        return
    if old in ONLY_DISPLAY or (to_stock and old == REPORT):
        result.note_removal(where, old, remove_ui_node(graph, node, partial(result.named, graph)))
        return

    successor = successor_of(old, any(socket["name"] == "clip" and socket.get("link") is not None for socket in inputs))
    stock, new = _twin(successor.node if successor else old, to_stock)
    _note_leftover(result, where, new, to_stock)
    if new == old:
        return
    shared, own = WIDGETS[stock] if stock else ((), ())
    if successor is None:
        values = _widget_values(node, shared + own if old.startswith(PREFIX) else shared)
        names, dropped = {socket["name"]: socket["name"] for socket in inputs}, []
    else:
        saved = _widget_values(node, successor.widgets)
        values, names = _carry(successor, saved), successor.carried
        shared = shared if stock else successor.widgets
        dropped = [name for name in saved if name not in names]
        if len(node.get("widgets_values") or ()) > len(saved):
            dropped.append("its trailing options")
        if result.title_of:  # they did nothing that an artist would miss
            dropped = []
        graph.keep_outputs(node, successor.outputs)

    if to_stock:
        names = {before: after for before, after in names.items() if after not in own}
        dropped += [
            f"{name} = {values[name]}" for name in own if values.get(name, OWN_DEFAULTS[name]) != OWN_DEFAULTS[name]
        ]
    dropped += [f"the link to {name}" for name in graph.keep_inputs(node, names)]
    _set_widget_values(
        node, shared if to_stock else shared + own, {**{name: OWN_DEFAULTS[name] for name in own}, **values}
    )
    node["type"] = new
    for name in _PACK_PROPERTIES:
        (node.get("properties") or {}).pop(name, None)
    result.note(where, old, new, dropped, not to_stock and _is_slowed(old, stock, values))


def _is_slowed(old: str, stock: str, values: dict[str, Any]) -> bool:
    return old in LEGACY and stock in SAMPLERS and values.get("precision") == "fp32"


def _widget_values(node: Node, names: tuple[str, ...]) -> dict[str, Any]:
    """Where the two fields differ, the named value holds, as in the editor."""
    named = node.get(_NAMED) or {}
    return _listed_values(node, names) | {name: named[name] for name in names if name in named}


def _listed_values(node: Node, names: tuple[str, ...]) -> dict[str, Any]:
    saved = node.get("widgets_values") or []
    if isinstance(saved, dict):
        return {name: saved[name] for name in names if name in saved}
    control = "control_after_generate"
    if control in names and len(saved) > (at := names.index(control)) and type(saved[at]) in (int, float):
        saved = [*saved[:at], CHOICES[control][0], *saved[at:]]  # saved without the seed's control widget
    return dict(zip(names, saved, strict=False))


def _set_widget_values(node: Node, names: tuple[str, ...], values: dict[str, Any]) -> None:
    by_name = {name: values[name] for name in names if name in values}
    if node.get(_NAMED) is not None:
        node[_NAMED] = dict(by_name)
    if isinstance(node.get("widgets_values"), dict):
        node["widgets_values"] = by_name
        return
    # An older file lacks the newer widgets. Nothing may follow a gap, or it would land in the wrong one.
    count = next((index for index, name in enumerate(names) if name not in values), len(names))
    node["widgets_values"] = [values[name] for name in names[:count]]
