"""The hidden file that is written before it takes another's place, and those that a killed process has left."""

import os
import re
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.[0-9a-f]{32}\.part")
_SECONDS_TO_LOCK = 60
"""An empty file that is younger than this may not have been locked yet."""


@contextmanager
def partial_file(target: Path, earlier: os.stat_result | None) -> Iterator[BinaryIO]:
    """It replaces `target` if the block ends well. `earlier` is the state of the file that is there now."""
    partial = target.with_name(f".{uuid.uuid4().hex}.part")
    mode = 0o600 if earlier else 0o666  # nobody else may open it before it has the earlier file's mode
    with ExitStack() as undo:
        undo.callback(partial.unlink, missing_ok=True)
        partial.touch(mode, exist_ok=False)
        with partial.open("wb") as file:
            if sys.platform != "win32":
                undo.callback(os.close, held := os.dup(file.fileno()))  # the lock lasts until the file has its place
                with suppress(OSError):  # some file systems have no locks
                    fcntl.flock(held, fcntl.LOCK_EX)
                if earlier:
                    _take_over(held, earlier)
            yield file
        partial.replace(target)


def clear_abandoned(folder: Path) -> None:
    """Delete the partial files that no process is writing. A lock ends with its process, however that ends."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _clear(folder / name)


def _clear(path: Path) -> None:
    state = path.lstat()
    if not stat.S_ISREG(state.st_mode) or (not state.st_size and time.time() - state.st_mtime < _SECONDS_TO_LOCK):
        return
    if sys.platform != "win32":  # Windows refuses by itself to delete a file that is open
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    path.unlink()


def _take_over(descriptor: int, earlier: os.stat_result) -> None:
    """As far as this user and this file system allow."""
    if sys.platform != "win32":
        for owner, group in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):
                os.fchown(descriptor, owner, group)
        with suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(earlier.st_mode))
