"""Files as people save them, and text for a terminal."""

import errno
import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .errors import NinodesError
from .log import size_text
from .records.partial import clear_abandoned, partial_file

MAX_BYTES = 64 << 20
"""For a text file that has no lower limit."""


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """An ordinary file for reading, or an error that names it."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # a device or a pipe has no size, and may not end
            raise NinodesError(f"{path} is not an ordinary file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise NinodesError(f"{path} cannot be read: {error.strerror}.") from error


def check_size(name: str, size: int, limit: int, what: str) -> None:
    """Raise if a file is larger than `what` may be."""
    if size > limit:
        raise NinodesError(
            f"{name} has {size_text(size)}, and the limit for {what} is {size_text(limit)}. Is it the right file?"
        )


def read_bytes(path: Path, limit: int = MAX_BYTES, what: str = "such a file") -> bytes:
    """A file's contents, or an error that names it."""
    with opened(path) as file:
        check_size(path.name, path.stat().st_size, limit, what)
        return file.read()


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that a reader sees all of or none of. Through a symbolic link, its target is written.

    One that is replaced keeps its mode and, where we may, its owner. A pipe or a device is written into.
    """
    earlier = path.stat() if path.exists() else None
    if earlier and stat.S_ISDIR(earlier.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder, and a file name is needed", str(path))
    if earlier and not stat.S_ISREG(earlier.st_mode):
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(path.parent)
    with partial_file(path, earlier) as file:
        yield file


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that a reader sees all of it or none of it."""
    with writing(path) as file:
        file.write(data)


def parse_json(data: bytes, name: str) -> Any:
    """JSON in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(data)
    except UnicodeDecodeError:
        raise NinodesError(f"{name} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        advice = "" if data.isascii() else " If it has been edited, save it as UTF-8."
        raise NinodesError(f"{name} is not JSON: {error}.{advice}") from None


def read_json(path: Path, limit: int = MAX_BYTES, what: str = "such a file") -> Any:
    """A JSON file, however an editor has saved it."""
    return parse_json(read_bytes(path, limit, what), path.name)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Rows in aligned columns."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """One line with no control characters, for text that comes from a stranger's file."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
