"""Saves the running prompt, its steps and the queue. The sampler's thread and the watch's thread both call it."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...rocm_ninodes.comparison.prompts import tag_of
from ...rocm_ninodes.log import logger
from ...rocm_ninodes.resume.prompts import key_of, saved_form
from ...rocm_ninodes.resume.saving import Queue, Saving
from ...rocm_ninodes.resume.shelf import Record, Shelf
from ...rocm_ninodes.workflows.twins import PREFIX, SAMPLERS
from .. import setting
from ..host.needs import RESUMING
from ..host.server import Job, ended_jobs, is_running, running_job, waiting_jobs

_SAMPLING = {PREFIX + name for name in (*SAMPLERS, "TuneModel")}
_SECONDS_BETWEEN_SAVES = 0.5
_lock = threading.RLock()
_keys: dict[str, str] = {}
"""By prompt id, for the queue as it was last seen."""
_saved_ids: set[str] = set()
"""The prompts that were in the queue when that was last saved. Each is saved from its start, and the queue with it."""
_latest: list["Keeper"] = []


class Keeper:
    """For one execution. Nothing that goes wrong in it reaches the run."""

    def __init__(self, job: Job, after: float) -> None:
        self.job = job
        workflow = job.workflow_id if isinstance(job.workflow_id, str) else ""
        key = key_of(job.prompt, job.outputs) if shelf().stopped() else ""  # a short run need not pay for it
        self.saving = Saving(shelf(), Record(prompt=key, workflow=workflow))
        _keys.pop(job.id, None)  # a client may use an id twice
        self.samplings: Counter[str] = Counter()
        """How often each node has sampled."""
        self.failure = ""
        """Why no more steps are saved."""
        self._due = time.monotonic() + (0 if self.saving.is_known or job.id in _saved_ids else after)
        self._has_ended = False

    def tick(self, *, now: bool = False) -> None:
        """Save, if it is time."""
        with self.guarded():
            if not self._has_ended and (now or time.monotonic() >= self._due):
                self._due = time.monotonic() + _SECONDS_BETWEEN_SAVES
                queue = _queue()
                if self.job.id in _keys:  # or else it has just ended
                    self.saving.record.prompt = _keys[self.job.id]
                    self.saving.save(queue)
                    _saved_ids.clear()
                    _saved_ids.update(_keys)

    def add(self, sampler: str, node: str, question: str, data: bytes) -> None:
        """One more answer of the model's."""
        with self.guarded():
            if not (self.failure or self._has_ended):
                self.saving.add(sampler, node, question, data)
                if self.saving.is_full:
                    self.tick(now=True)

    def end(self) -> None:
        """Once the prompt has left the queue. It may be called again."""
        with self.guarded():
            if not self._has_ended:
                self._has_ended = True
                events = {name for ended in ended_jobs(self.job.id) for name in ended.events}
                ending = "failed" if "execution_error" in events else "cancelled"
                self.saving.end(None if "execution_success" in events else ending)
                self.saving.shelf.tidy(_queue() if _keys else ())

    @contextmanager
    def tolerant(self) -> Iterator[None]:
        """For a block that runs no model, and so cannot meet Cancel. If it fails, no more steps are saved."""
        try:
            yield
        except Exception as error:
            if not self.failure:
                self.failure = getattr(error, "strerror", None) or f"saving failed ({error!r})"
                trace = None if isinstance(error, OSError) else error
                logger.warning("ROCm Ninodes saves no more of this run: %s.", self.failure, exc_info=trace)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """The same, for a block that changes what is saved."""
        with _lock, self.tolerant():
            yield


def keeper_for(prompt_id: str, is_switched: bool) -> Keeper | None:
    """For the prompt that has just started, if it is one to save."""
    with _lock:
        while _latest:
            _latest.pop().end()
        try:
            now = setting.current()
            job = running_job(prompt_id) if now.resume and not RESUMING.lack else None
            if job is None or tag_of(job.prompt):
                return None
            if is_switched or any(node.get("class_type") in _SAMPLING for node in job.prompt.values()):
                _latest.append(Keeper(job, now.resume_after))
                _latest[0].tick()
        except Exception:
            logger.exception("ROCm Ninodes cannot save this run. Please report this.")
        return _latest[0] if _latest else None


def shelf() -> Shelf:
    """In the pack's folder, which ComfyUI serves to no client."""
    return Shelf(setting.folder() / "resume")


@contextmanager
def settled() -> Iterator[Queue]:
    """Gives the queue. Within the block no keeper writes, and that of a prompt which has left the queue has ended."""
    with _lock:
        for keeper in _latest:
            if not is_running(keeper.job.id):
                keeper.end()
        yield _queue()


def _queue() -> Queue:
    jobs = [job for job in waiting_jobs() if not tag_of(job.prompt)]
    keys = {job.id: _keys.get(job.id) or key_of(job.prompt, job.outputs) for job in jobs}
    _keys.clear()
    _keys.update(keys)
    return {keys[job.id]: partial(saved_form, job.prompt, job.extra, job.outputs) for job in jobs}
