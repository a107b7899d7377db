"""The header of a safetensors file: an 8-byte length, then JSON that places each tensor in the data after it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from ..errors import NinodesError, UnsupportedError
from ..log import size_text
from ..records.journal import decision
from .identity import bad_file

MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors library itself."""
_TORCH_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)}
_UNFINISHED = "It is probably an unfinished download: let it finish, or download it again."


@dataclass(frozen=True)
class TensorEntry:
    """Where one tensor lies in its file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    size: int


@dataclass(frozen=True)
class Header:
    """A header that has passed every check."""

    entries: dict[str, TensorEntry]
    metadata: dict[str, str] | None
    stray_bytes: int
    """What follows the last tensor."""


def read_header(name: str, file: BinaryIO, file_size: int) -> Header:
    """Raises NinodesError for a damaged file, and UnsupportedError for a sound one with a dtype that we do not know."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    check_length(name, length, file_size)
    try:
        layout = json.loads(file.read(length).rstrip(b"\0").decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        layout = None
    if not isinstance(layout, dict):
        raise _damaged(name, "its header is not a JSON object")

    metadata = layout.pop("__metadata__", None)
    if isinstance(metadata, dict):
        metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    start = 8 + length
    stray = check_spans(name, layout, file_size - start)
    entries = {}
    for key, entry in sorted(layout.items()):
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(f"{name} holds tensors of type {entry['dtype']}")
        begin, end = entry["data_offsets"]
        entries[key] = TensorEntry(_DTYPES[entry["dtype"]], tuple(entry["shape"]), start + begin, end - begin)
    return Header(entries, metadata if isinstance(metadata, dict) else None, stray)


@decision("header length")
def check_length(name: str, length: int, file_size: int) -> None:
    """Raise unless a header of this length is plausible and all there."""
    if file_size >= 8 and length > MAX_HEADER_BYTES:
        problem = f"is not a safetensors file, or is damaged: it declares a header of {length:,} bytes"
        raise bad_file(name, f"{problem}, and the limit is {MAX_HEADER_BYTES:,}", "Download it again.")
    if 8 + length > file_size:
        raise bad_file(name, f"ends after {file_size:,} bytes, inside its header", _UNFINISHED)


@decision("header layout")
def check_spans(name: str, layout: Mapping[str, Any], data_size: int) -> int:
    """Raise unless every tensor has a place of its own in the data. Returns the bytes after the last one."""
    if not layout:
        raise _damaged(name, "it holds no tensors")
    spans = sorted((*_span(name, key, entry), key) for key, entry in layout.items())
    reached, previous = 0, ""
    for begin, end, key in spans:
        if begin < min(reached, end):
            raise _damaged(name, f"the tensors {_short(previous)} and {_short(key)} overlap")
        if end > reached:
            reached, previous = end, key
    if reached > data_size:
        if reached > sum(end - begin for begin, end, _ in spans) + data_size:
            raise _damaged(name, f"the tensor {_short(previous)} lies far outside the file")
        missing = reached - data_size
        amount = f"{missing:,} bytes" if missing < 1 << 20 else size_text(missing)
        raise bad_file(name, f"is cut short: the last {amount} of {size_text(reached)} are missing", _UNFINISHED)
    return data_size - reached


def _span(name: str, key: str, entry: Any) -> tuple[int, int]:
    def counts(values: Any) -> bool:
        return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)

    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape", ()), fields.get("data_offsets", ())
    if not (isinstance(dtype, str) and counts(shape) and len(shape) <= 64 and counts(offsets) and len(offsets) == 2):
        raise _damaged(name, f"the tensor {_short(key)} has no valid type, shape and offsets")
    begin, end = offsets
    size = math.prod(shape) * _DTYPES[dtype].itemsize if dtype in _DTYPES else end - begin
    if begin > end or size != end - begin or math.prod(filter(None, shape)) >= 2**59:
        raise _damaged(name, f"the offsets {offsets} of the tensor {_short(key)} do not fit its shape {shape}")
    return begin, end


def _damaged(name: str, detail: str) -> NinodesError:
    return bad_file(name, f"is damaged: {detail}", "Download it again, or export it again.")


def _short(key: str) -> str:
    return ascii(key[:120])
