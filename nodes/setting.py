"""The switch, its VAE precision, its forecast steps, and staying awake. They belong to the server, and outlast it."""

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

FORMAT = 2
"""1 has only `on` and `precision`."""
VARIABLES = {"on": "ROCM_NINODES_SWITCH", "precision": "ROCM_NINODES_SWITCH_PRECISION"}
VARIABLES |= dict.fromkeys(("forecast", "speed"), "ROCM_NINODES_SWITCH_FORECAST")
VARIABLES["awake"] = "ROCM_NINODES_KEEP_AWAKE"
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Setting:
    """What ComfyUI's settings show."""

    on: bool = False
    precision: str = "auto"
    forecast: bool = False
    speed: float = DEFAULT_SPEED
    awake: bool = True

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
    for name in ("on", "precision", "forecast", "awake"):
        if not (text := os.environ.get(VARIABLES[name], "").strip().lower()):
            continue
        try:
            if name == "forecast" and text not in ("on", "off", "0"):
                found |= _checked({"forecast": float(text) > 1, "speed": float(text)})
            else:
                found |= _checked({name: {"on": True, "1": True, "off": False, "0": False}.get(text, text)})
        except (NinodesError, ValueError):
            choices = {"precision": ", ".join(SWITCH_PRECISIONS), "forecast": "on, off, a speed from 1 to 6"}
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
        are_flags = type(given.on) is type(given.forecast) is type(given.awake) is bool
        if are_flags and given.precision in SWITCH_PRECISIONS and is_speed:
            return values
    raise NinodesError(
        f'Expected "on", "forecast" and "awake" as true or false, "precision" as one of '
        f'{", ".join(SWITCH_PRECISIONS)}, and "speed" from {SPEEDS[0]:g} to {SPEEDS[1]:g}.'
    )


def _path() -> Path:
    return Path(folder_paths.get_system_user_directory("rocm_ninodes")) / "switch.json"


def _stored() -> Setting:
    if SETTINGS.lack or not os.path.exists(path := _path()):
        return Setting()
    try:
        document = read_json(path, _MAX_BYTES)
        if not isinstance(document, dict) or document.pop("format", None) not in (1, FORMAT):
            raise NinodesError(f"Expected format 1 or {FORMAT}.")
        return Setting(**_checked(document))
    except NinodesError as error:
        _warn_once(f"{path} is ignored, so the switch is off until it is set again. {error}")
        return Setting()


@cache
def _warn_once(message: str) -> None:
    logger.warning("ROCm Ninodes: %s", message)
