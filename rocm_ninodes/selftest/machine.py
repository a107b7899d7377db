"""What a self-test says about the software, and nothing about the person."""

import getpass
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

from .. import __version__
from ..capture.values import without_home

_MODULES = Path("/sys/module")
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_PATH = re.compile(r"""(?<=['"])(?:[A-Za-z]:|~)?[\\/][^'"]+|(?<![\w/])(?:[A-Za-z]:|~|\.{1,2})?[\\/][^\s'"]+""")


def versions() -> dict[str, str]:
    """An empty one is absent, or not known."""
    return {
        "pack": __version__,
        "torch": torch.__version__,
        "rocm": torch.version.hip or "",
        "driver": _driver(),
        "python": platform.python_version(),
        "system": platform.system(),
        "system release": platform.version() if sys.platform == "win32" else platform.release(),
    }


def anonymous(text: str) -> str:
    """A driver's or a compiler's message, without its paths and the user's name."""
    text = _PATH.sub("PATH", without_home(text))
    with suppress(OSError, KeyError):  # a container's user may have no name
        return re.sub(rf"\b{re.escape(getpass.getuser())}\b", "USER", text)
    return text


def _driver() -> str:
    if sys.platform == "win32":
        import winreg

        found = []
        for adapter in range(8):
            with (
                suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_ADAPTERS}\{adapter:04}") as key,
            ):
                found.append(" ".join(winreg.QueryValueEx(key, name)[0] for name in ("ProviderName", "DriverVersion")))
        return "; ".join(dict.fromkeys(found))
    for name in ("amdgpu", "nvidia"):
        with suppress(OSError):
            return f"{name} {(_MODULES / name / 'version').read_text(encoding='ascii').strip()}"
    return "amdgpu of this kernel" if (_MODULES / "amdgpu").is_dir() else ""
