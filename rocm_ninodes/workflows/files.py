"""Finding the workflows in a file: JSON as ComfyUI exports it, or a picture or an animation that it has saved."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import NinodesError
from ..text import check_size, opened, parse_json
from .media import MAX_TEXT, reader_of

MAX_MEDIA = 2 << 30
"""For a picture or an animation. JSON, in a file of its own or inside one of those, has MAX_TEXT."""
_DEPTH = 6


class NoWorkflowError(NinodesError):
    """A sound file that holds no workflow."""


def is_api_format(workflow: Mapping[str, Any]) -> bool:
    """Whether a workflow is nodes by id, as the server takes them. The UI exports a missing node without a type."""
    nodes = workflow.values()
    if not all(isinstance(node, dict) and ("class_type" in node or "inputs" in node) for node in nodes):
        return False
    return any("class_type" in node for node in nodes)


def read_workflow(path: Path) -> dict[str, Any]:
    """A file's workflow, in the API format if it has that."""
    with opened(path) as file:
        found = [workflow for workflow, _ in places([document_of(file, path.name)[0]])]
    prompt = next(filter(is_api_format, found), {})
    for key, node in prompt.items():
        if "class_type" not in node:
            raise NinodesError(
                f"Node {key} of {path.name} has no type. Install its pack, and export the workflow again."
            )
    return prompt or found[0]


def document_of(file: BinaryIO, name: str) -> tuple[Any, bool]:
    """All that a JSON file holds and False, or a picture's workflows by keyword and True. It holds at least one."""
    head, size = file.read(64), file.seek(0, io.SEEK_END)
    file.seek(0)
    if (read := reader_of(head)) is None:
        check_size(name, size, MAX_TEXT, "a workflow")
        if head.translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip()[:1] not in b"{[":
            raise NinodesError(
                f"{name} is not JSON, nor a PNG, WebP, EXR, SVG, WebM or MP4 file. A JPEG or a GIF holds no workflow."
            )
        document = parse_json(file.read(), name)
    else:
        check_size(name, size, MAX_MEDIA, "a picture or an animation")
        document = {}
        for keyword, text in read(file, name).items():
            check_size(f"The {keyword} in {name}", len(text), MAX_TEXT, "a workflow")
            document[keyword] = parse_json(text, f"The {keyword} in {name}")
        if not document:
            raise NoWorkflowError(
                f"{name} holds no workflow. Editors and websites often strip it: use the original file."
            )
    if not any(places([document])):
        raise NoWorkflowError(f"{name} is JSON, but not a ComfyUI workflow in the UI or the API format.")
    return document, read is not None


def places(holder: Any, depth: int = 0) -> Iterator[tuple[dict[str, Any], Callable[[Any], None]]]:
    """Each workflow within a list or a dict, and a function that puts another in its place.

    A request to the server, its history and its queue hold workflows among other things. Exported node templates hold
    them as text.
    """
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        as_text = key == "data" and isinstance(value, str) and value.startswith("{")
        inner = parse_json(value.encode(errors="replace"), "A template") if as_text else value
        if _is_workflow(inner):
            yield inner, partial(_put, holder, key, as_text)
        elif isinstance(value, dict | list) and depth < _DEPTH:
            yield from places(value, depth + 1)


def _put(holder: Any, key: Any, as_text: bool, workflow: Any) -> None:
    holder[key] = json.dumps(workflow) if as_text else workflow


def _is_workflow(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if is_api_format(value):
        nodes = value.values()
        return all(isinstance(n.get("class_type", ""), str) and isinstance(n.get("inputs"), dict) for n in nodes)
    return isinstance(value.get("nodes"), list)
