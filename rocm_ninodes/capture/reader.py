"""Opening a capture that may come from a stranger. Nothing in it can name or run code."""

import os
import pickletools
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from ..errors import CaptureError
from ..log import size_text
from ..records.outcome import RunOutcome
from .values import from_plain

FORMAT = 3
"""It differs from 1 and 2 only in the fields of "outcome"."""
MAGIC = "rocm-ninodes capture"
MAX_BYTES = 32 << 30
_SMALL, _COPIES = 16 << 20, 3

_LITERALS = frozenset(
    "BININT BININT1 BININT2 LONG1 BINFLOAT "
    "SHORT_BINUNICODE BINUNICODE BINUNICODE8 SHORT_BINBYTES BINBYTES BINBYTES8".split()
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERANDS = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_STEPS = 4_000_000
_FIELDS = {"node": str, "inputs": dict, "decisions": list, "seconds": float, "peak_bytes": int}


def load_capture(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A capture as a dict with real tensors; docs/capture.md lists its keys. Raises CaptureError for any other file."""
    try:
        data = _read(Path(path))
    except OSError as error:
        raise CaptureError(f"it cannot be read ({error.strerror})") from error
    if not data:
        raise CaptureError("the file is empty")
    try:
        plain = _unpickle(data)
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError):
        raise CaptureError("it is cut short, damaged, or not a pickle") from None

    if not isinstance(plain, dict) or plain.get("magic") != MAGIC or type(plain.get("format")) is not int:
        raise CaptureError("it is a pickle, but not a capture")
    if plain["format"] > FORMAT:
        raise CaptureError(f"it has format {plain['format']}, and this release reads up to {FORMAT}: update the pack")
    capture: dict[str, Any] = from_plain(plain)
    for key, kind in _FIELDS.items():
        if not isinstance(capture.get(key), kind):
            raise CaptureError(f"its {key} field is missing or damaged")
    return {"outcome": _first_outcome(capture), **capture}


def _read(path: Path) -> bytes:
    """A capture names itself in its first bytes. Any other file is read only if it is small, to say what it is."""
    if path.exists() and not path.is_file():
        raise CaptureError("it is not an ordinary file")
    with path.open("rb") as file:
        size, named = path.stat().st_size, MAGIC.encode() in file.read(256)
        if size > MAX_BYTES or (size > _SMALL and not named):
            what = "it" if named else "it does not start as a capture does. It"
            raise CaptureError(f"{what} has {size_text(size)}, and the limit for a capture is {size_text(MAX_BYTES)}")
        if _COPIES * size > (free := psutil.virtual_memory().available):
            raise CaptureError(f"opening it takes {size_text(_COPIES * size)}, and {size_text(free)} is free")
        file.seek(0)
        return file.read()


def _first_outcome(capture: dict[str, Any]) -> dict[str, Any]:
    """A capture of 0.1.0 has no outcome. It kept its precision only in its summary, so this migration reads that."""
    summary = str(capture.get("summary") or "")
    work, found, rest = summary, "", ""
    if match := re.fullmatch(r"(.*?) in (fp32|bf16|fp16)\b,? ?(.*)", summary, re.DOTALL):
        work, found, rest = match.groups()
    costs = {name: capture[name] for name in ("seconds", "peak_bytes")}
    return asdict(RunOutcome(capture["node"], work=work, precision=found, details=[rest] if rest else [], **costs)) | {
        "role": "",
        "route": "",
    }


def _unpickle(data: bytes) -> Any:
    """Follow only the pickle instructions that build plain values.

    `pickle.Unpickler` is not enough even with `find_class` refused: it allocates whatever size a file declares, and
    hashes keys that are nested to any depth.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for step, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if step > _MAX_STEPS:
            raise CaptureError("it holds absurdly many values")
        if name in _LITERALS or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _OPERANDS or name in ("APPENDS", "SETITEMS", "TUPLE"):
            start = len(stack) - _OPERANDS[name] if name in _OPERANDS else marks.pop()
            items = stack[start:]
            del stack[start:]
            _combine(name, stack, items)
        elif name in ("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"):
            raise CaptureError("it refers to Python code, which a capture never does")
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise CaptureError(f"it is not a capture: it uses the pickle instruction {name}")
    (value,) = stack
    return value


def _combine(name: str, stack: list[Any], items: list[Any]) -> None:
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(type(key) in (str, int) for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise CaptureError("it has a dict key that is neither text nor a number")
