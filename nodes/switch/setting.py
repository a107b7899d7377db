"""Whether the switch is on, and its VAE precision. Both belong to the server, and outlast it."""

import json
import os
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import folder_paths

from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.log import logger
from ...rocm_ninodes.text import read_json, write_atomically
from ...rocm_ninodes.workflows.switching import PRECISIONS

FORMAT = 1
VARIABLES = {"on": "ROCM_NINODES_SWITCH", "precision": "ROCM_NINODES_SWITCH_PRECISION"}
_WORDS: dict[str, dict[str, bool | str]] = {
    "on": {"on": True, "1": True, "off": False, "0": False},
    "precision": {name: name for name in PRECISIONS},
}
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Setting:
    """What the toggle and the choice beside it say."""

    on: bool = False
    precision: str = "auto"


def current() -> Setting:
    """What is stored, unless a variable says otherwise."""
    return replace(_stored(), **fixed())  # type: ignore[arg-type]


def fixed() -> dict[str, bool | str]:
    """The fields that the environment sets."""
    found = {}
    for name, variable in VARIABLES.items():
        text = os.environ.get(variable, "").strip().lower()
        if text in _WORDS[name]:
            found[name] = _WORDS[name][text]
        elif text:
            _warn_once(f"{variable} is {text!r}, so it is ignored. Set it to one of {', '.join(_WORDS[name])}.")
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


def _checked(values: object) -> dict[str, object]:
    if (
        not isinstance(values, dict)
        or not values.keys() <= VARIABLES.keys()
        or not isinstance(values.get("on", False), bool)
        or values.get("precision", "auto") not in PRECISIONS
    ):
        raise NinodesError(f'Expected "on" as true or false, and "precision" as one of {", ".join(PRECISIONS)}.')
    return values


def _path() -> Path:
    return Path(folder_paths.get_system_user_directory("rocm_ninodes")) / "switch.json"


def _stored() -> Setting:
    if not os.path.exists(path := _path()):
        return Setting()
    try:
        document = read_json(path, _MAX_BYTES)
        if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
            raise NinodesError(f"Expected format {FORMAT}.")
        return Setting(**_checked(document))  # type: ignore[arg-type]
    except NinodesError as error:
        _warn_once(f"{path} is ignored, so the switch is off until it is set again. {error}")
        return Setting()


@cache
def _warn_once(message: str) -> None:
    logger.warning("ROCm Ninodes: %s", message)
