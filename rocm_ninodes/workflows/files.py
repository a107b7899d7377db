"""Workflows in JSON files and in the text chunks of a PNG."""

import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import NinodesError
from ..text import parse_json, read_bytes

PNG = b"\x89PNG\r\n\x1a\n"
_KEYWORDS = ("workflow", "prompt")
"""ComfyUI stores the UI format under the first and the API format under the second."""
_MAX_TEXT = 256 << 20


def is_api_format(workflow: Mapping[str, Any]) -> bool:
    """Whether a workflow is nodes by id, as the server takes them."""
    return bool(workflow) and all(isinstance(node, dict) and "class_type" in node for node in workflow.values())


def read_workflow(path: Path) -> dict[str, Any]:
    """A JSON file's workflow, or a PNG's in the API format if it has that."""
    found = workflows_in(read_bytes(path), path.name)
    return found.get("prompt") or found["workflow"]


def workflows_in(data: bytes, name: str) -> dict[str, dict[str, Any]]:
    """A file's workflows, by the keyword that a PNG would hold each under. There is at least one."""
    if not data.startswith(PNG):
        document = parse_json(data, name)
        if (
            isinstance(document, dict)
            and isinstance(document.get("prompt"), dict)
            and is_api_format(document["prompt"])
        ):
            document = document["prompt"]  # a saved request to the server
        workflow = _checked(document, name)
        return {"prompt" if is_api_format(workflow) else "workflow": workflow}
    texts = filter(None, (_text(kind, body, name) for kind, body in _chunks(data, name)))
    found = {keyword: _checked(parse_json(text, f"The {keyword} in {name}"), name) for keyword, text in texts}
    if not found:
        raise NinodesError(f"{name} holds no workflow. Editors and websites often strip it: use the original file.")
    return found


def with_workflows(png: bytes, name: str, workflows: Mapping[str, Any]) -> bytes:
    """A PNG with other workflows in it. Every other chunk stays byte for byte."""
    parts = [PNG]
    for kind, body in _chunks(png, name):
        if text := _text(kind, body, name):
            kind, body = b"tEXt", f"{text[0]}\0{json.dumps(workflows[text[0]])}".encode("ascii")
        parts.append(struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)))
    return b"".join(parts)


def _checked(document: Any, name: str) -> dict[str, Any]:
    if isinstance(document, dict):
        if is_api_format(document):
            nodes = document.values()
            if all(isinstance(node["class_type"], str) and isinstance(node.get("inputs"), dict) for node in nodes):
                return document
        elif isinstance(document.get("nodes"), list):
            return document
    raise NinodesError(f"{name} is JSON, but not a ComfyUI workflow in the UI or the API format.")


def _chunks(png: bytes, name: str) -> Iterator[tuple[bytes, bytes]]:
    start, kind = len(PNG), b""
    while kind != b"IEND":
        end = start + 12 + int.from_bytes(png[start : start + 4], "big")
        if end > len(png):
            raise NinodesError(f"{name} is a PNG that is cut short.")
        kind = png[start + 4 : start + 8]
        yield kind, png[start + 8 : end - 4]
        start = end


def _text(kind: bytes, body: bytes, name: str) -> tuple[str, bytes] | None:
    """A chunk's keyword and text, if it holds a workflow."""
    keyword, _, text = body.partition(b"\0")
    if kind not in (b"tEXt", b"zTXt", b"iTXt") or keyword.decode("latin-1") not in _KEYWORDS:
        return None
    compressed = kind == b"zTXt" or (kind == b"iTXt" and text[:1] == b"\1")
    if kind != b"tEXt":  # a method; for iTXt also a flag, a language and a translated keyword
        text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    try:
        return keyword.decode(), zlib.decompressobj().decompress(text, _MAX_TEXT) if compressed else text
    except zlib.error:
        raise NinodesError(f"The workflow in {name} is damaged.") from None
