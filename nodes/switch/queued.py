"""A prompt keeps the setting that it was queued with. That is noted here, and not in the prompt."""

from dataclasses import replace

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ...rocm_ninodes.policy import MIXED
from ...rocm_ninodes.workflows.twins import PREFIX, SWITCHED
from .. import host
from .setting import Setting

OFF = Setting()
_MOST_ENDED = 1024
_settings: dict[str, Setting] = {}
"""By prompt id, the oldest first."""


def note(prompt_id: str, setting: Setting) -> Setting:
    """Record the setting of a prompt that is being queued, and return it. An id that is in the queue keeps its own."""
    waiting = {job[1] for job in host.waiting_jobs()}
    if prompt_id in waiting:
        return setting_of(prompt_id)
    _settings.pop(prompt_id, None)
    if setting.active:
        _settings[prompt_id] = setting
        for ended in set(list(_settings)[:-_MOST_ENDED]) - waiting:
            del _settings[ended]
    return setting


def setting_of(prompt_id: str) -> Setting:
    """Of a prompt that waits, runs or has lately run."""
    return _settings.get(prompt_id, OFF)


def in_force() -> Setting:
    """That of the running prompt."""
    prompt_id = get_progress_state().prompt_id
    return setting_of(prompt_id) if prompt_id in _settings and host.running_job(prompt_id) else OFF


def for_current_node() -> Setting:
    """As much of the running prompt's setting as ComfyUI's cache knows of for the node that runs.

    Another pack's node may expand into stock's nodes, or call ours. Its result is cached whatever the setting, so it
    must be exact.
    """
    setting = in_force()
    if is_fingerprinted():
        return setting
    return replace(setting, precision="auto" if setting.precision == MIXED else setting.precision, forecast=False)


def is_fingerprinted() -> bool:
    """Whether the cache tells one setting from another for the node of the workflow that runs now."""
    context, graph = get_executing_context(), get_progress_state().dynprompt
    if context is None or not graph.has_node(context.node_id):
        return True
    return graph.get_node(graph.get_real_node_id(context.node_id))["class_type"].removeprefix(PREFIX) in SWITCHED


def any_waiting() -> bool:
    """Whether a prompt that was queued with an active setting has yet to end."""
    return any(job[1] in _settings for job in host.waiting_jobs())
