"""Run mypy on the source, laid out as ComfyUI loads it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rocm_ninodes.layout import copy_pack

from .environment import ROOT, WORK


def main() -> int:
    """The pack is one package whose name is its folder's, and mypy needs that to be a valid name."""
    with tempfile.TemporaryDirectory() as name:
        copy_pack(Path(name) / "pack")
        for folder in ("tools", "benchmarks", "rocm_ninodes"):
            shutil.copytree(ROOT / folder, Path(name) / folder, ignore=shutil.ignore_patterns("*.db", "*.json"))
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(WORK / "mypy")]
        return subprocess.call([sys.executable, "-m", "mypy", *options, "pack", "tools", "benchmarks"], cwd=name)


if __name__ == "__main__":
    sys.exit(main())
