"""A download that has its full size, but zeros where its data never arrived."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator
from typing import BinaryIO

from ..log import size_text
from .header import TensorEntry
from .identity import bad_file

LEAST_HOLE = 1 << 20
_PROBES, _PAGE = 64, 4096
_CHANCE = 32
"""Bytes of real values that may happen to be zero beside a row of zeros."""


def check_filled(name: str, file: BinaryIO, entries: Collection[TensorEntry]) -> None:
    """Raise if a long run of zeros starts or ends within a row. A model's own zeros are whole rows or tensors."""
    placed = sorted((entry for entry in entries if entry.size), key=lambda entry: entry.offset)
    if not placed:
        return
    starts, end, reached = [entry.offset for entry in placed], placed[-1].offset + placed[-1].size, 0
    for place in _probes(starts[0], end):
        if place < reached or _read(file, place, _PAGE).strip(b"\0"):
            continue
        first, reached = _edge(file, place, starts[0]), _edge(file, place, end)
        within = (_cuts_a_row(placed[bisect_right(starts, edge) - 1], edge) for edge in (first, reached))
        if reached - first >= LEAST_HOLE and any(within):
            raise bad_file(
                name,
                f"has {size_text(reached - first)} of zeros where weights should be",
                "It is probably an unfinished download: let it finish, or download it again.",
            )


def _probes(start: int, end: int) -> Iterator[int]:
    if end - start >= LEAST_HOLE:
        yield from range(start, end - _PAGE, max(LEAST_HOLE // 2, (end - start) // _PROBES))
        yield end - _PAGE


def _read(file: BinaryIO, place: int, count: int) -> bytes:
    file.seek(place)
    return file.read(count)


def _edge(file: BinaryIO, place: int, limit: int) -> int:
    """Where the zeros at `place` end, on the way to `limit`."""
    while place != limit:
        count = min(abs(limit - place), LEAST_HOLE)
        data = _read(file, place, count) if limit > place else _read(file, place - count, count)[::-1]
        zeros = len(data) - len(data.lstrip(b"\0"))
        place += zeros if limit > place else -zeros
        if zeros < count:
            break
    return place


def _cuts_a_row(entry: TensorEntry, place: int) -> bool:
    row = math.prod(entry.shape[1:]) * entry.dtype.itemsize
    return (
        len(entry.shape) > 1
        and place < entry.offset + entry.size
        and _CHANCE < (place - entry.offset) % row < row - _CHANCE
    )
