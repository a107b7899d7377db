"""One prompt's run, as it is saved. Until it has run for long enough, its steps wait in memory."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from .shelf import Record, Shelf

MOST_WAITING_BYTES = 64 << 20
"""With more steps than this in memory, saving begins early."""
Queue = Mapping[str, Callable[[], dict[str, Any]]]
"""By key: what gives each prompt's saved form. It has the running one too."""


class Saving:
    """Its methods raise an OSError if the disk refuses. It is for one thread at a time."""

    def __init__(self, shelf: Shelf, record: Record) -> None:
        self.shelf = shelf
        self.record = record
        stopped = shelf.stopped()
        earlier = [each for each in stopped if record.prompt and each.prompt == record.prompt]
        self.is_resumed = bool(earlier)
        self.is_known = any(record.prompt in each.prompts for each in stopped)
        """Whether a stopped run has this prompt, if only in its queue."""
        self.earlier_steps = {name: node for each in earlier for name, node in each.samplers.items()}
        record.samplers |= self.earlier_steps
        self._written: Record | None = None
        self._written_queue: list[str] = []
        self._is_held = False
        self._waiting: list[tuple[str, str, bytes]] = []
        self._waiting_bytes = 0
        self._undo = ExitStack()

    @property
    def has_begun(self) -> bool:
        """Whether it is on the disk."""
        return self._written is not None

    @property
    def is_full(self) -> bool:
        """Whether it must begin, for the sake of memory."""
        return self._waiting_bytes > MOST_WAITING_BYTES

    def save(self, queue: Queue) -> None:
        """Bring the disk up to date. What this run now holds is taken out of the stopped ones."""
        self.record.waiting = [key for key in queue if key != self.record.prompt]
        if not self._is_held:
            self._undo.enter_context(self.shelf.holding(self.record))
            self._is_held = True
        self._write_record()
        if self._written_queue != list(queue):
            for key, form in queue.items():
                if not self.shelf.has_prompt(key) or (key == self.record.prompt and not self._written_queue):
                    self.shelf.write_prompt(key, form())
            for other in self.shelf.stopped():
                # A prompt that has steps keeps its own record for as long as it only waits.
                self.shelf.release(other, {*queue} - ({other.prompt} - {self.record.prompt}))
            self._written_queue = list(queue)
        self._write_answers()

    def add(self, sampler: str, node: str, question: str, data: bytes) -> None:
        """One more answer of the model's."""
        self.record.samplers[sampler] = node
        self._waiting.append((sampler, question, data))
        self._waiting_bytes += len(data)
        if self._written is not None:
            if sampler not in self._written.samplers:
                self._write_record()
            self._write_answers()

    def end(self, ending: str | None) -> None:
        """None is success. The waiting prompts are left out, because a server that lives still has them."""
        with self._undo:
            self._waiting.clear()
            if self.has_begun:
                self.record.waiting = []
                self.record.ending = ending or ""
                self.record.prompt = self.record.prompt if ending else ""
                self._write_record()

    def _write_record(self) -> None:
        if self.record != self._written:
            self.record.saved = time.time()
            record = deepcopy(self.record)
            self.shelf.write(record)
            self._written = record

    def _write_answers(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        for answer in waiting:
            self.shelf.write_answer(*answer)
