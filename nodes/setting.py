"""The switch, its VAE precision, forecast steps, staying awake and resuming. They belong to the server."""

import json
import os
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import folder_paths

from ..rocm_ninodes.errors import NinodesError
from ..rocm_ninodes.log import logger
from ..rocm_ninodes.sampling.advice import DEFAULT_SPEED, SPEEDS
from ..rocm_ninodes.text import read_json, write_atomically
from ..rocm_ninodes.workflows.twins import PREFIX, SWITCH_PRECISIONS, SWITCHED, WITH_A_MODEL, WITH_A_VAE
from .host.needs import SETTINGS

FORMAT = 3
"""1 has only `on` and `precision`, and 2 has nothing on resuming."""
VARIABLES = {"on": "ROCM_NINODES_SWITCH", "precision": "ROCM_NINODES_SWITCH_PRECISION"}
VARIABLES |= dict.fromkeys(("forecast", "speed"), "ROCM_NINODES_SWITCH_FORECAST")
VARIABLES["awake"] = "ROCM_NINODES_KEEP_AWAKE"
VARIABLES |= dict.fromkeys(("resume", "resume_after"), "ROCM_NINODES_RESUME_AFTER")
_MOST_SECONDS = 86400
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Setting:
    """What ComfyUI's settings show."""

    on: bool = False
    precision: str = "auto"
    forecast: bool = False
    speed: float = DEFAULT_SPEED
    awake: bool = True
    resume: bool = True
    resume_after: float = 60
    """The seconds after which a prompt is saved."""

    @property
    def active(self) -> bool:
        """Whether it changes any run."""
        return self.on or self.forecast

    @property
    def forecast_speed(self) -> float | None:
        """None if it is off."""
        return self.speed if self.forecast else None

    def fingerprint(self, name: str) -> str:
        """All of it that changes the result of a node of this `class_type`. It is empty if nothing does."""
        tuned = f"ROCm {self.precision if name in WITH_A_VAE else 'auto'}" if self.on and name in SWITCHED else ""
        return (
            f"{tuned} at speed {self.speed:g}" if self.forecast and name.removeprefix(PREFIX) in WITH_A_MODEL else tuned
        )


def current() -> Setting:
    """What is stored, unless a variable says otherwise."""
    return replace(_stored(), **fixed())


def fixed() -> dict[str, Any]:
    """The fields that the environment sets."""
    found: dict[str, Any] = {}
    for name in ("on", "precision", "forecast", "awake", "resume"):
        if not (text := os.environ.get(VARIABLES[name], "").strip().lower()):
            continue
        try:
            if name == "forecast" and text not in ("on", "off", "0"):
                found |= _checked({"forecast": float(text) > 1, "speed": float(text)})
            elif name == "resume" and text not in ("on", "off"):
                found |= _checked({"resume": True, "resume_after": float(text)})
            else:
                found |= _checked({name: {"on": True, "1": True, "off": False, "0": False}.get(text, text)})
        except (NinodesError, ValueError):
            choices = {"precision": ", ".join(SWITCH_PRECISIONS), "forecast": "on, off, a speed from 1 to 6"}
            choices["resume"] = f"on, off, seconds from 0 to {_MOST_SECONDS}"
            _warn_once(
                f"{VARIABLES[name]} is {text!r}, so it is ignored. Set it to one of {choices.get(name, 'on, off')}."
            )
    return found


def change(values: object) -> None:
    """Store some of the fields, as a client has sent them."""
    checked = _checked(values)
    for name, value in fixed().items():
        if checked.get(name, value) != value:
            raise NinodesError(f"{VARIABLES[name]} decides this. Unset it, and restart ComfyUI.")
    document = {"format": FORMAT, **asdict(_stored()), **checked}
    try:
        write_atomically(_path(), json.dumps(document).encode())
    except OSError as error:
        raise NinodesError(f"{_path()} cannot be written: {error.strerror}. Set {VARIABLES['on']} instead.") from error


def _checked(values: object) -> dict[str, Any]:
    if isinstance(values, dict) and values.keys() <= VARIABLES.keys():
        given = Setting(**values)
        is_speed = type(given.speed) in (int, float) and SPEEDS[0] <= given.speed <= SPEEDS[1]
        are_flags = type(given.on) is type(given.forecast) is type(given.awake) is type(given.resume) is bool
        is_delay = type(given.resume_after) in (int, float) and 0 <= given.resume_after <= _MOST_SECONDS
        if are_flags and given.precision in SWITCH_PRECISIONS and is_speed and is_delay:
            return values
    raise NinodesError(
        f'Expected "on", "forecast", "awake" and "resume" as true or false, "precision" as one of '
        f'{", ".join(SWITCH_PRECISIONS)}, "speed" from {SPEEDS[0]:g} to {SPEEDS[1]:g}, '
        f'and "resume_after" from 0 to {_MOST_SECONDS}.'
    )


def folder() -> Path:
    """The pack's own, among ComfyUI's user files."""
    return Path(folder_paths.get_system_user_directory("rocm_ninodes"))


def _path() -> Path:
    return folder() / "switch.json"


def _stored() -> Setting:
    if SETTINGS.lack or not os.path.exists(path := _path()):
        return Setting()
    try:
        document = read_json(path, _MAX_BYTES)
        if not isinstance(document, dict) or document.pop("format", None) not in (1, 2, FORMAT):
            raise NinodesError(f"Expected a format from 1 to {FORMAT}.")
        return Setting(**_checked(document))
    except NinodesError as error:
        _warn_once(f"{path} is ignored, so the switch is off until it is set again. {error}")
        return Setting()


@cache
def _warn_once(message: str) -> None:
    logger.warning("ROCm Ninodes: %s", message)
