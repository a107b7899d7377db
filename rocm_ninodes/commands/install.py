"""Laying the pack out in a ComfyUI's `custom_nodes`. It copies files, and installs no package.

Only a file that is provably ours is ever deleted: the receipt has its hash, or the new copy has the same bytes.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import __version__
from ..errors import NinodesError
from ..layout import FOLDER_NAME, copies_in, copy_pack

_RECEIPT = ".installed-by-rocm-ninodes"
"""The version, then a line for each file: its hash and its path. That of 0.1.0 has the version alone."""
_KEPT = "kept"
_CODE_FOLDERS, _CODE = ("rocm_ninodes", "nodes", "web"), (".py", ".js")
_LARGEST = 16 << 20
"""None of our files comes near this."""


def install(comfyui: Path) -> str:
    """Install or upgrade, and say what was done. The user's files stay, and a failed upgrade changes nothing."""
    custom_nodes = comfyui / "custom_nodes"
    if not custom_nodes.is_dir():
        raise NinodesError(f"{comfyui} has no custom_nodes folder. Give the folder that holds it.")
    target = custom_nodes / FOLDER_NAME
    taken = [target] if target.exists() or target.is_symlink() else []
    for present in dict.fromkeys([*copies_in(custom_nodes), *taken]):
        if (present / ".git").exists():
            raise NinodesError(
                f"{present} is a git clone, which is never overwritten. Update it with `git pull`, or move it away."
            )
        if present != target or present.is_symlink() or not (present / _RECEIPT).is_file():
            raise NinodesError(f"{present} was not made by this command, so it is left alone. Move it away first.")

    before = version_in(target) if target.exists() else None
    try:
        interrupted = list(filter(_is_stage, sorted(custom_nodes.glob(f"{FOLDER_NAME}-????????.disabled"))))
        # ComfyUI skips a folder whose name ends in .disabled, so it never loads one that is half written.
        stage = Path(tempfile.mkdtemp(prefix=f"{FOLDER_NAME}-", suffix=".disabled", dir=custom_nodes))
        try:
            moved = _replace(target, stage, interrupted)
        except BaseException:
            if not (stage / "old").exists():  # else it holds the user's files, and the next run recovers them
                shutil.rmtree(stage, ignore_errors=True)
            raise
    except OSError as error:
        raise NinodesError(
            f"{target} could not be written ({error}). Close ComfyUI, and check the folder's permissions."
        ) from error
    for leftover in (stage, *interrupted):
        shutil.rmtree(leftover, ignore_errors=True)

    done = f"Installed {__version__} in" if before is None else f"Replaced {before} with {__version__} in"
    notes = [" Your files from an interrupted install are back."] if interrupted and moved else []
    if aside := [path for path in moved if path.relative_to(target).parts[0] == _KEPT and path.name != _KEPT]:
        notes.append(
            f" {len(aside)} older or changed files are in {target / _KEPT}: delete them if they are not yours."
        )
    return f"{done} {target}.{''.join(notes)} Restart ComfyUI to load it."


def version_in(pack: Path) -> str:
    """The version of a copy of the pack, read without importing it."""
    try:
        source = (pack / "rocm_ninodes" / "__init__.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        source = ""
    found = re.search(r'^__version__ = "(.+)"', source, re.MULTILINE)
    return found[1] if found else "an unknown version"


def _is_stage(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink() and {entry.name for entry in folder.iterdir()} <= {"new", "old"}


def _replace(target: Path, stage: Path, interrupted: list[Path]) -> list[Path]:
    """Returns where the user's files have gone."""
    new, done = stage / "new", list[tuple[Path, Path]]()
    copy_pack(new)
    lines = [_line(new, path) for path in sorted(new.rglob("*")) if path.is_file()]
    (new / _RECEIPT).write_text("\n".join([__version__, *lines, ""]), encoding="utf-8")

    def move(source: Path, destination: Path) -> Path:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)
        done.append((source, destination))
        return destination

    try:
        if target.exists():
            move(target, stage / "old")
        move(new, target)
        # 0.1.0 moved the captures into its new copy before that was in place. Without an old copy, a stage has none.
        begun = [leftover for leftover in (stage, *interrupted) if (leftover / "old").is_dir()]
        return [
            move(path, _free_place(target, path.relative_to(copy), stage.name[len(FOLDER_NAME) + 1 :][:8]))
            for copy in (entry / name for entry in begun for name in ("old", "new") if (entry / name).is_dir())
            for path in list(_users(copy, copy, {*lines, *_receipt(copy)}, target))
        ]
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise


def _users(copy: Path, folder: Path, ours: set[str], target: Path) -> Iterator[Path]:
    """What is not provably ours in an older copy. A folder that the new one lacks goes whole."""
    for path in sorted(folder.iterdir()):
        relative = path.relative_to(copy)
        if path.is_dir() and not path.is_symlink():
            if (target / relative).is_dir() or (relative.parts[0] in _CODE_FOLDERS and path.name != "__pycache__"):
                yield from _users(copy, path, ours, target)
            elif path.name != "__pycache__":
                yield path
        elif (
            path.is_symlink()
            or path.stat().st_size > _LARGEST
            or (str(relative) != _RECEIPT and _line(copy, path) not in ours)
        ):
            yield path


def _free_place(target: Path, relative: Path, label: str) -> Path:
    """Its own place, unless that is taken or ComfyUI would run it there."""
    place, runs = target / relative, relative.parts[0] in _CODE_FOLDERS and relative.suffix in _CODE
    while runs or place.exists() or place.is_symlink():
        place, runs, label = target / _KEPT / label / relative, False, label + "_"
    return place


def _line(copy: Path, path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()} {path.relative_to(copy).as_posix()}"


def _receipt(copy: Path) -> list[str]:
    receipt = copy / _RECEIPT
    return receipt.read_text(encoding="utf-8", errors="replace").splitlines() if receipt.is_file() else []
