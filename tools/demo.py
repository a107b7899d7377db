"""Run a workflow on our nodes beside its stock twin, save both pictures, and print time, memory and difference.

With no options it sets up its own ComfyUI and seeded models under .work. Your own ComfyUI is only read.
The last workflow shows forecast steps on a small trained model, which it downloads (140 MB).
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import environment


def main() -> int:
    """Find or set up a ComfyUI, and hand over to `rocm-ninodes bench` in its Python."""
    parser = argparse.ArgumentParser(prog="python -m tools.demo", description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=os.environ.get("COMFYUI_PATH"), help="your ComfyUI's folder")
    parser.add_argument("--python", help="the Python that runs it (default: its venv's, or else this one)")
    parser.add_argument("--checkpoint", help="a name in its checkpoints folder, or a path")
    parser.add_argument("--only", choices=("image", "video", "forecast"), help="run one of the workflows")
    parser.add_argument("--out", type=Path, default="ninodes-bench", help="the folder for the pictures")
    arguments, others = parser.parse_known_args()

    if arguments.comfyui is None:
        comfyui, python = environment.host(), arguments.python or str(environment.python())
    else:
        comfyui, python = arguments.comfyui.resolve(), arguments.python or _python_of(arguments.comfyui.resolve())
    cases = {"image": ["flux"], "video": ["wan"], "forecast": ["trained"], None: ["flux", "wan", "trained"]}[
        arguments.only
    ]
    command = [os.path.abspath(shutil.which(python) or python), "-B", "-m", "rocm_ninodes", "bench", *cases]
    command += ["--comfyui", str(comfyui), "--out", str(arguments.out.resolve()), *others]
    if checkpoint := arguments.checkpoint:
        command += ["--checkpoint", os.path.abspath(checkpoint) if os.path.isfile(checkpoint) else checkpoint]
    if not os.path.isfile(command[0]):
        parser.error(f"there is no Python at {python}")

    # A clone inside the user's ComfyUI is part of their install, so the seeded models then go elsewhere.
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as scratch:
        models = scratch if comfyui in environment.MODELS.parents else str(environment.MODELS)
        return subprocess.call([*command, "--models", models], cwd=environment.ROOT)


def _python_of(comfyui: Path) -> str:
    venvs = [base / name for base in (comfyui, comfyui.parent) for name in ("venv", ".venv")]
    found = [comfyui.parent / "python_embeded" / "python.exe"]
    found += [folder / tail for folder in venvs for tail in ("bin/python", "Scripts/python.exe")]
    return str(next((path for path in found if path.is_file()), sys.executable))


if __name__ == "__main__":
    sys.exit(main())
