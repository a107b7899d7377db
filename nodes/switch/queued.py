"""A prompt keeps the setting that it was queued with. That is noted here, and not in the prompt."""

from comfy_execution.progress import get_progress_state

from .. import host
from .setting import Setting

OFF = Setting()
_MOST_ENDED = 1024
_settings: dict[str, Setting] = {}
"""By prompt id, the oldest first."""


def note(prompt_id: str, setting: Setting) -> None:
    """For a prompt that is being queued."""
    _settings.pop(prompt_id, None)
    if setting.active:
        _settings[prompt_id] = setting
        if len(_settings) % _MOST_ENDED == 0:
            for ended in set(list(_settings)[:-_MOST_ENDED]) - {job[1] for job in host.waiting_jobs()}:
                del _settings[ended]


def setting_of(prompt_id: str) -> Setting:
    """Of a prompt that waits, runs or has lately run."""
    return _settings.get(prompt_id, OFF)


def in_force() -> Setting:
    """That of the running prompt."""
    prompt_id = get_progress_state().prompt_id
    return setting_of(prompt_id) if prompt_id in _settings and host.running_job(prompt_id) else OFF


def any_waiting() -> bool:
    """Whether a prompt that was queued with an active setting has yet to end."""
    return any(job[1] in _settings for job in host.waiting_jobs())
