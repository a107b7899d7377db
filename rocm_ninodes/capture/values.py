"""Values as a capture holds them: None, numbers, text, bytes, lists, tuples and dicts, and nothing else.

Anything else is a dict whose key TAG says what it stands for: a "tensor" (dtype, shape, little-endian bytes), a
"nested" tensor (parts), a "dtype" (name), a "record" (one of our dataclasses), or an "object" that is only described.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError

TAG = "__kind__"
_PACK = __name__.partition(".")[0]
_MAX_DEPTH = 48
_MAX_VALUES = 500_000
_USER_FOLDER = re.compile(r"(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\n'\"]+", re.IGNORECASE)
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def without_home(text: str) -> str:
    """A text with the user's home folder, and any that looks like one, written as ~."""
    home = os.path.expanduser("~").rstrip("\\/")
    for spelling in (home, home.replace("\\", "/"), home.replace("\\", "\\\\")) if len(home) > 3 else ():
        text = re.sub(re.escape(spelling) + r"(?![\w.-])", "~", text)
    return _USER_FOLDER.sub("~", text)


def to_plain(root: object, describe: Callable[[object], Mapping[str, object]] = lambda value: {}) -> Any:
    """A value in plain form. `describe` gives facts about a foreign object."""
    tensors: dict[int, tuple[Tensor, dict[str, Any]]] = {}

    def convert(value: Any, depth: int) -> Any:
        if value is None or type(value) in (bool, int, float, bytes):
            return value
        if isinstance(value, str):
            return without_home(str.__str__(value))
        if isinstance(value, torch.dtype):
            return {TAG: "dtype", "name": str(value).removeprefix("torch.")}
        if isinstance(value, Tensor) and not (value.is_nested or value.is_meta or value.is_sparse):
            if id(value) not in tensors:  # pickle then stores a tensor that occurs twice only once
                data = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
                fields = {"dtype": convert(value.dtype, depth)["name"], "shape": list(value.shape)}
                raw = data.view(torch.uint8).numpy().tobytes() if data.numel() else b""
                tensors[id(value)] = value, {TAG: "tensor", **fields, "data": raw}
            return tensors[id(value)][1]
        if depth < _MAX_DEPTH // 2:
            if isinstance(value, list | tuple):
                items = [convert(item, depth + 1) for item in value]
                return items if isinstance(value, list) else tuple(items)
            if isinstance(value, dict) and TAG not in value and all(type(key) in (str, int) for key in value):
                return {convert(key, depth): convert(item, depth + 1) for key, item in value.items()}
            if getattr(value, "is_nested", False) is True:
                return {TAG: "nested", "parts": convert(list(value.unbind()), depth + 1)}
            if dataclasses.is_dataclass(value) and type(value).__module__.startswith(f"{_PACK}."):
                fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
                return {TAG: "record", "type": type(value).__name__, "fields": convert(fields, depth + 1)}
            return {TAG: "object", "type": type(value).__name__, **convert(dict(describe(value)), depth + 1)}
        return {TAG: "object", "type": type(value).__name__}

    return convert(root, 0)


def from_plain(root: Any) -> Any:
    """A plain value with real tensors and dtypes. The other tagged dicts stay. The value may come from a stranger."""
    tensors: dict[tuple[int, str, str], Tensor] = {}
    copies: dict[int, Tensor] = {}
    visited = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal visited
        visited += 1
        if depth > _MAX_DEPTH or visited > _MAX_VALUES:
            raise CaptureError("its values are nested or repeated absurdly")
        if isinstance(value, list | tuple):
            return type(value)(convert(item, depth + 1) for item in value)
        if not isinstance(value, dict):
            return value
        if value.get(TAG) == "dtype":
            return _dtype(value.get("name"))
        if value.get(TAG) != "tensor":
            return {key: convert(item, depth + 1) for key, item in value.items()}

        dtype, shape, data = _dtype(value.get("dtype")), value.get("shape", ""), value.get("data")
        sizes_valid = isinstance(shape, list) and len(shape) <= 16 and all(type(n) is int and n >= 0 for n in shape)
        if not sizes_valid or not isinstance(data, bytes) or math.prod(filter(None, shape)) >= 2**48:
            raise CaptureError("a tensor in it has an absurd or invalid shape")
        if math.prod(shape) * dtype.itemsize != len(data):
            raise CaptureError(f"a tensor in it declares the shape {shape} but holds {len(data):,} bytes")
        if not data:
            return torch.empty(shape, dtype=dtype)
        if id(data) not in copies:  # so that many references to one block of bytes cost its size once
            copies[id(data)] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return tensors.setdefault((id(data), str(dtype), str(shape)), copies[id(data)].view(dtype).view(shape))

    return convert(root, 0)


def _dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or name not in _DTYPES or name.startswith("q"):
        raise CaptureError("it names a dtype that this torch does not have")
    return _DTYPES[name]
