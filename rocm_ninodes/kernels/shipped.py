"""The code objects for gfx1151 that come with the pack. `kernels build` writes their folder."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import NinodesError
from . import hip
from .cache import FORMAT
from .operation import Launch, Variant, digest_of
from .ops import OPERATIONS

TARGET = "gfx1151"
FOLDER = Path(__file__).with_name(TARGET)
MANIFEST = "manifest.json"
_REMEDY = "install the pack again"


def unavailable_reason() -> str | None:
    """Why none of them can run."""
    try:
        _manifest(FOLDER)
        hip.runtime()
    except NinodesError as error:
        return str(error)
    return None


def compiler() -> str:
    """What made them."""
    return f"shipped code of Triton {_manifest(FOLDER)[0]}"


def integrity_error(variant: Variant) -> str | None:
    """What is wrong with a variant's file."""
    try:
        _read(variant)
    except NinodesError as error:
        return str(error)
    return None


def load(variant: Variant, device: torch.device) -> Launch:
    """Raises NinodesError."""
    return hip.launcher(variant, *_read(variant), device)


def _read(variant: Variant) -> tuple[bytes, int]:
    """Its code, once the checksum is right, and the shared memory that it needs."""
    name = f"{variant.name}.hsaco"
    try:
        checksum, shared_bytes = _manifest(FOLDER)[1][name]
        code = (FOLDER / name).read_bytes()
    except (KeyError, OSError) as error:
        raise NinodesError(f"the shipped file {name} is missing: {_REMEDY}") from error
    if hashlib.sha256(code).hexdigest() != checksum:
        raise NinodesError(f"the shipped file {name} fails its checksum: {_REMEDY}")
    return code, shared_bytes


@cache
def _manifest(folder: Path) -> tuple[str, dict[str, tuple[Any, int]]]:
    """Triton's version, and each file's checksum and shared memory."""
    try:
        whole = json.loads((folder / MANIFEST).read_bytes())
        if (whole["format"], whole["target"], whole["source_sha256"]) != (FORMAT, TARGET, digest_of(OPERATIONS)):
            raise NinodesError(f"the shipped kernels were built from another version of their source: {_REMEDY}")
        listed = [kernel for kernel in whole["kernels"] if "file" in kernel]
        return str(whole["triton"]), {entry["file"]: (entry["sha256"], int(entry["shared_bytes"])) for entry in listed}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise NinodesError(f"the shipped kernels' {MANIFEST} is missing or damaged: {_REMEDY}") from error
