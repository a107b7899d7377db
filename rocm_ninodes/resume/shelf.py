"""The folder of saved runs. Several servers may share it, and any of them may be killed at any moment.

A run's record is written before the prompts and steps that it names, and whatever no record names is deleted.
"""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import NinodesError
from ..log import size_text
from ..text import read_bytes, read_json, writing

FORMAT = 1
MOST_SECONDS = 7 * 24 * 3600
MOST_BYTES = 10 * 10**9
SPARE_BYTES = 2 << 30
"""So much of the disk is left free, for the run's own results."""
_BYTES_BETWEEN_COUNTS = 64 << 20


@dataclass
class Record:
    """What is known of one saved run."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    prompt: str = ""
    """The key of the prompt that ran. It is empty once that has been queued again without the `waiting` ones."""
    waiting: list[str] = field(default_factory=list)
    samplers: dict[str, str] = field(default_factory=dict)
    """The node's id for each folder of steps."""
    ending: str = "interrupted"
    """Or "cancelled" or "failed", if the server lived to say so."""
    saved: float = 0.0
    """When, in seconds since 1970."""
    workflow: str = ""
    """The editor's id for it."""
    sampler: str = ""
    """The title of the latest, which had done `step` of its `steps`."""
    step: int = 0
    steps: int = 0
    starts_again: str = ""
    """Why that sampler's steps are not saved."""

    @property
    def prompts(self) -> list[str]:
        """The keys, in the order of the queue."""
        return [key for key in (self.prompt, *self.waiting) if key]


class Shelf:
    """What is damaged counts as absent. Only writing raises, and then an OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._allowance = 0
        """The bytes that may be written before the folder is measured again."""

    @contextmanager
    def holding(self, record: Record) -> Iterator[None]:
        """Mark a run as in progress. The mark ends with its process, however that ends."""
        lock = self._lock(record.id)
        self._make(Path(lock.lock_file).parent)
        with lock.acquire(timeout=5):
            yield

    def stopped(self) -> list[Record]:
        """The runs that no server is working on, the latest first."""
        records = (record for record in self._records() if not self._is_held(record.id))
        return sorted(records, key=lambda record: -record.saved)

    def write(self, record: Record) -> None:
        """Add a record or replace it. One that names no prompt is deleted."""
        if record.prompts:
            self._write_json(self._record_path(record.id), asdict(record))
        else:
            self._record_path(record.id).unlink(missing_ok=True)

    def release(self, record: Record, keys: Collection[str]) -> None:
        """Take prompts out of a stopped run, because they are saved elsewhere, or done, or not wanted."""
        if not any(key in keys for key in record.prompts):
            return
        waiting = [key for key in record.waiting if key not in keys]
        is_out = record.prompt in keys
        rest = Record(record.id, ending=record.ending, saved=record.saved) if is_out else record
        self.write(replace(rest, waiting=waiting))

    def has_prompt(self, key: str) -> bool:
        """Whether its file is there."""
        return self._prompt_path(key).exists()

    def write_prompt(self, key: str, saved: dict[str, Any]) -> None:
        """Takes what `prompts.saved_form` gives."""
        self._write_json(self._prompt_path(key), saved)

    def read_prompt(self, key: str) -> dict[str, Any] | None:
        """What was given to `write_prompt`."""
        saved = _read_json(self._prompt_path(key))
        return saved if saved and isinstance(saved.get("request"), dict) else None

    def has_steps(self, sampler: str) -> bool:
        """Whether any answer of this sampler's is there."""
        return bool(_listed(self.folder / "steps" / sampler))

    def write_answer(self, sampler: str, question: str, data: bytes) -> None:
        """Its checksum shows if it was cut short, so it is written in place."""
        path = self.folder / "steps" / sampler / question
        self._reserve(len(data))
        self._make(path.parent)
        path.touch(0o600)
        path.write_bytes(data)

    def read_answer(self, sampler: str, question: str) -> bytes:
        """It is empty if there is none."""
        with suppress(NinodesError):
            return read_bytes(self.folder / "steps" / sampler / question, MOST_BYTES)
        return b""

    def delete_steps(self, sampler: str) -> None:
        """All of one sampler's."""
        _delete(self.folder / "steps" / sampler)

    def tidy(self, queued: Collection[str] = ()) -> None:
        """Delete what is too old, is damaged or belongs to no run. The prompts that are `queued` stay."""
        runs, prompts, steps = (_listed(self.folder / name) for name in ("runs", "prompts", "steps"))
        records = [record for record in self._records() if _is_recent(record) or self._is_held(record.id)]
        named = {name for record in records for name in (record.id, *record.prompts, *record.samplers)} | {*queued}
        for path in (*runs, *prompts, *steps):
            is_in_use = self._is_held(path.stem) if path in runs else False
            if path.stem not in named and not is_in_use and not _is_being_written(path):
                _delete(path)

    def _reserve(self, size: int) -> None:
        """Make room, at the cost of the oldest stopped runs' steps."""
        if size > self._allowance:
            wanted = size + min(_BYTES_BETWEEN_COUNTS, MOST_BYTES // 100)
            stopped = self.stopped()
            in_use = {name for record in self._records() if record not in stopped for name in record.samplers}
            old = [name for record in stopped for name in record.samplers if name not in in_use]
            while (is_over := _size_of(self.folder) + wanted > MOST_BYTES) and old:
                self.delete_steps(old.pop())
            if is_over:
                raise OSError(errno.ENOSPC, f"saved runs may take only {MOST_BYTES / 10**9:g} GB")
            if shutil.disk_usage(self.folder).free - wanted < SPARE_BYTES:
                raise OSError(errno.ENOSPC, f"the disk has less than {size_text(SPARE_BYTES)} to spare")
            self._allowance = wanted
        self._allowance -= size

    def _records(self) -> Iterator[Record]:
        plain = asdict(Record())
        for path in (path for path in _listed(self.folder / "runs") if path.suffix == ".json"):
            found = _read_json(path) or {}
            if found.keys() == plain.keys() and all(type(found[name]) is type(plain[name]) for name in plain):
                record = Record(**found)
                names = (*record.prompts, *record.samplers)
                if record.id == path.stem and all(isinstance(name, str) and name.isalnum() for name in names):
                    yield record

    def _record_path(self, run: str) -> Path:
        return self.folder / "runs" / f"{run}.json"

    def _prompt_path(self, key: str) -> Path:
        return self.folder / "prompts" / f"{key}.json"

    def _lock(self, run: str) -> Any:
        return FileLock(self.folder / "runs" / f"{run}.lock", mode=0o600, thread_local=False)

    def _is_held(self, run: str) -> bool:
        lock = self._lock(run)
        try:
            if os.path.exists(lock.lock_file):
                lock.acquire(timeout=0)
                lock.release()
        except (OSError, NotImplementedError) as error:  # the second is from a file system without locks
            return isinstance(error, Timeout)
        return False

    def _make(self, folder: Path) -> None:
        if not folder.is_dir():
            if folder != self.folder:
                self._make(folder.parent)
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def _write_json(self, path: Path, document: dict[str, Any]) -> None:
        self._make(path.parent)
        with writing(path) as file:
            os.chmod(file.name, 0o600)
            file.write(json.dumps({"format": FORMAT, **document}).encode())
            file.flush()
            os.fsync(file.fileno())  # a hang of the GPU often ends with the power button


def _read_json(path: Path) -> dict[str, Any] | None:
    with suppress(NinodesError):
        document = read_json(path)
        if isinstance(document, dict) and document.pop("format", None) == FORMAT:
            return document
    return None


def _is_recent(record: Record) -> bool:
    return time.time() - record.saved < MOST_SECONDS


def _is_being_written(path: Path) -> bool:
    with suppress(OSError):
        return path.suffix == ".part" and time.time() - path.stat().st_mtime < 60
    return False


def _listed(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another server has just deleted it
                size += os.path.getsize(os.path.join(parent, name))
    return size


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
