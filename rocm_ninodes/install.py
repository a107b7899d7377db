"""Laying the pack out in a ComfyUI's `custom_nodes`. It copies files, and installs no package."""

import re
import shutil
import tempfile
from pathlib import Path

from . import __version__
from .errors import NinodesError
from .layout import FOLDER_NAME, copies_in, copy_pack

_RECEIPT = ".installed-by-rocm-ninodes"
_CAPTURES = Path("data") / "captured"


def install(comfyui: Path) -> str:
    """Install or upgrade, and say what was done. An upgrade keeps the captures, and a failed one changes nothing."""
    custom_nodes = comfyui / "custom_nodes"
    if not custom_nodes.is_dir():
        raise NinodesError(f"{comfyui} has no custom_nodes folder. Give the folder that holds it.")
    target = custom_nodes / FOLDER_NAME
    for present in dict.fromkeys([*copies_in(custom_nodes), *[target] * (target.exists() or target.is_symlink())]):
        if (present / ".git").exists():
            raise NinodesError(
                f"{present} is a git clone, which is never overwritten. Update it with `git pull`, or move it away."
            )
        if present != target or present.is_symlink() or not (present / _RECEIPT).is_file():
            raise NinodesError(f"{present} was not made by this command, so it is left alone. Move it away first.")

    before = version_in(target) if target.exists() else None
    try:
        # ComfyUI skips a folder whose name ends in .disabled, so it never loads one that is half written.
        stage = Path(tempfile.mkdtemp(prefix=f"{FOLDER_NAME}-", suffix=".disabled", dir=custom_nodes))
        try:
            _replace(target, stage)
        finally:
            if target.exists() or not (stage / "old").exists():  # else it holds the only copy of the user's captures
                shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise NinodesError(
            f"{target} could not be written ({error}). Close ComfyUI, and check the folder's permissions."
        ) from error
    done = f"Installed {__version__} in" if before is None else f"Replaced {before} with {__version__} in"
    return f"{done} {target}. Restart ComfyUI to load it."


def version_in(pack: Path) -> str:
    """The version of a copy of the pack, read without importing it."""
    try:
        source = (pack / "rocm_ninodes" / "__init__.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        source = ""
    found = re.search(r'^__version__ = "(.+)"', source, re.MULTILINE)
    return found[1] if found else "an unknown version"


def _replace(target: Path, stage: Path) -> None:
    new, old = stage / "new", stage / "old"
    copy_pack(new)
    (new / _RECEIPT).write_text(f"{__version__}\n", encoding="ascii")
    moves = [(new, target)]
    if target.exists():
        moves.insert(0, (target, old))
        if (target / _CAPTURES).is_dir():
            (new / _CAPTURES).parent.mkdir()
            moves.insert(1, (old / _CAPTURES, new / _CAPTURES))
    done: list[tuple[Path, Path]] = []
    try:
        for source, destination in moves:
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise
