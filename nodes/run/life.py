"""The life of a prompt that concerns us: it is queued with a setting, watched while it runs, and then reported on."""

from dataclasses import dataclass, replace
from typing import Any

from ...rocm_ninodes.policy import MIXED
from ...rocm_ninodes.workflows.twins import PREFIX, SWITCHED
from ..host.execution import latest_execution, running_node
from ..host.server import is_running, waiting_jobs
from ..setting import Setting
from .watch import Watch

OFF = Setting()
MISSED_THE_SWITCH = "The switch did nothing, because this ComfyUI has changed: it ran stock's nodes without asking it."
_MOST_ENDED = 1024


@dataclass(eq=False)
class Life:
    """One prompt. What it was queued with is noted here, and not in the prompt."""

    prompt_id: str
    setting: Setting = OFF
    watch: Watch | None = None
    """From the moment that ComfyUI first asks one of our nodes or the switch for a fingerprint."""
    is_switched: bool = False
    """Whether the switch has given its fingerprints, by which ComfyUI's cache tells one setting from another."""
    has_missed_the_switch: bool = False


_lives: dict[str, Life] = {}
"""By prompt id, the oldest first."""


def admit(prompt_id: str, setting: Setting) -> Life:
    """The life of a prompt that is being queued. An id that is in the queue already keeps its own."""
    waiting = {job.id for job in waiting_jobs()}
    if prompt_id in waiting:
        return find(prompt_id)
    _lives.pop(prompt_id, None)
    if setting.active:
        _lives[prompt_id] = Life(prompt_id, setting)
    for ended in set(list(_lives)[:-_MOST_ENDED]) - waiting:
        del _lives[ended]
    return find(prompt_id)


def find(prompt_id: str) -> Life:
    """That of a prompt which waits, runs or has lately run. Any other has one in which nothing has happened."""
    return _lives.get(prompt_id) or Life(prompt_id)


def running() -> Life | None:
    """That of the running prompt. None if ComfyUI is used as a library."""
    execution = latest_execution()
    if execution is None or not is_running(execution.prompt_id):
        return None
    if execution.prompt_id not in _lives:
        _lives[execution.prompt_id] = Life(execution.prompt_id)
    return _lives[execution.prompt_id]


def watched() -> Watch | None:
    """The watch on the running prompt, which starts now unless it has started already."""
    life = running()
    execution = latest_execution()
    if life is None or execution is None:
        return None
    if life.watch is None or life.watch.execution != execution:
        life.is_switched = False
        life.watch = Watch(execution, life.setting)
    return life.watch


def fingerprint(value: Any) -> Any:
    """Pass on the current node's fingerprint for ComfyUI's cache, and see that it leaves no trace in the prompt."""
    if (watch := watched()) and (node := running_node()):
        watch.fingerprinted.append(node.entry)
    return value


def in_force() -> Setting:
    """The setting of the running prompt."""
    return life.setting if (life := running()) else OFF


def for_current_node() -> Setting:
    """As much of that setting as ComfyUI's cache knows of for the node that runs.

    Another pack's node may expand into stock's nodes, or call ours. Its result is cached whatever the setting, so it
    must be exact.
    """
    setting = in_force()
    if is_fingerprinted():
        return setting
    return replace(setting, precision="auto" if setting.precision == MIXED else setting.precision, forecast=False)


def is_fingerprinted() -> bool:
    """Whether the cache tells one setting from another for the node of the workflow that runs now."""
    node = running_node()
    return node is None or node.prompt[node.key]["class_type"].removeprefix(PREFIX) in SWITCHED
