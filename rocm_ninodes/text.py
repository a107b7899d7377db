"""Files as people save them, and text for a terminal."""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import NinodesError


def read_bytes(path: Path) -> bytes:
    """A file's contents, or an error that names it."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise NinodesError(f"{path} cannot be read: {error.strerror}.") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that a reader sees all of it or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def parse_json(data: bytes, name: str) -> Any:
    """JSON in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or in Windows' Western code page."""
    try:
        try:
            return json.loads(data)
        except UnicodeDecodeError:
            return json.loads(data.decode("cp1252"))
    except (ValueError, RecursionError) as error:
        raise NinodesError(f"{name} is not JSON: {error}.") from None


def read_json(path: Path) -> Any:
    """A JSON file, however an editor has saved it."""
    return parse_json(read_bytes(path), path.name)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Rows in aligned columns."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """One line with no control characters, for text that comes from a stranger's file."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
