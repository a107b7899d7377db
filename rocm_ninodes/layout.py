"""Where the pack's files are, in a clone or in a wheel, and how they lie in `custom_nodes`."""

import shutil
from pathlib import Path

ENGINE = Path(__file__).resolve().parent
PACK = ENGINE / "_pack" if (ENGINE / "_pack").is_dir() else ENGINE.parent
"""The folder that holds `nodes/`. A wheel carries it inside the engine, because `nodes` is ComfyUI's name."""
FOLDER_NAME = "rocm-ninodes"
_PARTS = ("__init__.py", "nodes", "web", "example_workflows", "proven_optimizations.yaml", "pyproject.toml", "LICENSE")


def copy_pack(destination: Path) -> None:
    """Lay out in a new folder everything that ComfyUI loads."""
    ignored = shutil.ignore_patterns("__pycache__", "_pack")
    shutil.copytree(ENGINE, destination / ENGINE.name, ignore=ignored)
    for part in (PACK / name for name in _PARTS):
        if part.is_dir():
            shutil.copytree(part, destination / part.name, ignore=ignored)
        elif part.is_file():
            shutil.copyfile(part, destination / part.name)


def copies_in(custom_nodes: Path) -> list[Path]:
    """The folders of `custom_nodes` that hold this pack and that ComfyUI would load."""
    markers = sorted(custom_nodes.glob("*/nodes/extension.py"))
    packs = (marker.parents[1] for marker in markers)
    return [pack for pack in packs if (pack / "rocm_ninodes").is_dir() and not pack.name.endswith(".disabled")]


def surrounding_comfyui() -> Path | None:
    """The folder whose `custom_nodes` this copy lies in."""
    return PACK.parents[1] if PACK.parent.name == "custom_nodes" else None
