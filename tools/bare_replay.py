"""Run tests/replay in a new venv that holds the engine's dependencies and pytest, and nothing of ComfyUI."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from .environment import ROOT

_WANTED = ("torch", "numpy", "safetensors", "psutil", "pytest", "hypothesis")


def main() -> int:
    """`FOLDER`. The packages are linked from this venv, which saves installing torch a second time."""
    folder = Path(sys.argv[1]) / "bare"
    venv.create(folder)
    source = Path(sysconfig.get_path("purelib"))
    site = folder / source.relative_to(sys.prefix)
    for name in _top_level_names():
        try:
            (site / name).symlink_to(source / name, (source / name).is_dir())
        except OSError:  # Windows allows links only in developer mode
            (shutil.copytree if (source / name).is_dir() else shutil.copy)(source / name, site / name)
    assert not list(site.glob("comfy*"))
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    return subprocess.call([str(python), "-m", "pytest", "-q", "tests/replay"], cwd=ROOT)


def _top_level_names() -> set[str]:
    names: set[str] = set()
    seen: set[str] = set()
    waiting = [Requirement(name) for name in _WANTED]
    while waiting:
        requirement = waiting.pop()
        if str(requirement) in seen:
            continue
        seen.add(str(requirement))
        distribution = metadata.distribution(requirement.name)
        names |= {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or any(
                needed.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)
            ):
                waiting.append(needed)
    return names


if __name__ == "__main__":
    sys.exit(main())
