"""Race results kept on disk, so that later runs make the same choices and repeat bit for bit."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from .errors import NinodesError
from .hardware import Hardware
from .log import logger
from .text import write_atomically

FORMAT = 1
_LOCK_SECONDS = 30


def folder_from(variable: str, text: str) -> Path:
    """The folder that an environment variable's text names."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise NinodesError(
            f"{variable} is {text!r}, which names the home folder of a user who does not exist. Write ~/ for your own."
        ) from None


def cache_dir() -> Path:
    """ROCM_NINODES_CACHE_DIR, or a folder in the user's cache directory."""
    if chosen := os.environ.get("ROCM_NINODES_CACHE_DIR", "").strip():
        return folder_from("ROCM_NINODES_CACHE_DIR", chosen)
    base = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "rocm-ninodes"


def kernel_dir() -> Path:
    """Where compiled kernels are kept."""
    return cache_dir() / "kernels"


class Store:
    """One JSON file of results. If it cannot be written, they last until the process ends."""

    def __init__(self, path: Path, owner: str = "") -> None:
        self.path, self.owner = path, owner
        self._entries: dict[str, Any] = {}
        self._version: object = None
        self._writable = True

    def get(self, key: str) -> Any:
        """The stored value, or None."""
        return self._current().get(key)

    def items(self) -> list[tuple[str, Any]]:
        """Every key with its value."""
        return list(self._current().items())

    def put(self, key: str, value: Any) -> None:
        """Store a value, beside whatever another process has stored meanwhile."""
        self._entries = {**self._current(), key: value}
        if not self._writable:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                self._entries = {**self._read(), key: value}
                document = {"format": FORMAT, "device": self.owner, "entries": self._entries}
                write_atomically(self.path, json.dumps(document, indent=1).encode())
            self._version = "written"
        except (OSError, NotImplementedError) as error:  # the second is from a file system without locks
            self._writable = False
            logger.warning(
                "ROCm Ninodes cannot store its algorithm choices (%s), so it will time them again after a restart. "
                "Set ROCM_NINODES_CACHE_DIR to a writable folder.",
                error,
            )

    def _current(self) -> dict[str, Any]:
        """With what another process has stored meanwhile. Once the file is deleted, all is forgotten."""
        try:
            state = self.path.stat()
        except OSError:
            if self._version is not None:
                self._entries, self._version = {}, None
            return self._entries
        if (version := (state.st_ino, state.st_mtime_ns, state.st_size)) != self._version:
            unsaved = {} if self._writable else self._entries
            self._entries, self._version = unsaved | self._read(), version
        return self._entries

    def _read(self) -> dict[str, Any]:
        try:
            document = json.loads(self.path.read_bytes())
            return dict(document["entries"]) if document["format"] == FORMAT else {}
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}


def store_for(hardware: Hardware) -> Store:
    """The store for a device under this torch build and its convolution library."""
    library = torch.backends.mkldnn if hardware.kind == "cpu" else torch.backends.cudnn
    owner = f"{hardware.name} {hardware.arch}, torch {torch.__version__}, library {'on' if library.enabled else 'off'}"
    return _open(cache_dir() / f"choices-v{FORMAT}-{hashlib.sha256(owner.encode()).hexdigest()[:12]}.json", owner)


@cache
def _open(path: Path, owner: str) -> Store:
    return Store(path, owner)
