"""Decode a real photograph by stock in tiles, by stock whole and by our nodes, and compare them in one picture.

With no options it sets up its own ComfyUI under .work, and downloads a trained VAE (335 MB). Your own ComfyUI is only
read. The other parts run whole workflows beside their stock twins, and take several minutes each on a CPU.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import environment

_BENCH_CASES = {"image": "flux", "video": "wan", "forecast": "trained"}


def main() -> int:
    """Find or set up a ComfyUI, and hand over to its Python."""
    parser = argparse.ArgumentParser(prog="python -m tools.demo", description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=os.environ.get("COMFYUI_PATH"), help="your ComfyUI's folder")
    parser.add_argument("--python", help="the Python that runs it (default: its venv's, or else this one)")
    parser.add_argument("--checkpoint", help="run the image workflow on this name in its checkpoints folder, or path")
    parser.add_argument("--only", choices=("photo", *_BENCH_CASES), help="run one part (default: photo)")
    parser.add_argument("--all", action="store_true", help="run every part")
    parser.add_argument("--out", type=Path, default="ninodes-bench", help="the folder for the pictures")
    arguments, others = parser.parse_known_args()

    if arguments.comfyui is None:
        comfyui, python = environment.host(), arguments.python or str(environment.python())
    else:
        comfyui, python = arguments.comfyui.resolve(), arguments.python or _python_of(arguments.comfyui.resolve())
    python = os.path.abspath(shutil.which(python) or python)
    if not os.path.isfile(python):
        parser.error(f"there is no Python at {python}")
    parts = (
        [*_BENCH_CASES, "photo"]
        if arguments.all
        else [arguments.only or ("image" if arguments.checkpoint else "photo")]
    )
    commands = []
    if cases := [_BENCH_CASES[part] for part in parts if part != "photo"]:
        commands.append(["rocm_ninodes", "bench", *cases])
        if checkpoint := arguments.checkpoint:
            commands[0] += ["--checkpoint", os.path.abspath(checkpoint) if os.path.isfile(checkpoint) else checkpoint]
    if "photo" in parts:
        commands.append(["tools.photo"])

    # A clone inside the user's ComfyUI is part of their install, so the models then go elsewhere.
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as scratch:
        models = scratch if comfyui in environment.MODELS.parents else str(environment.MODELS)
        options = ["--comfyui", str(comfyui), "--out", str(arguments.out.resolve()), "--models", models, *others]
        return max(
            subprocess.call([python, "-B", "-m", *command, *options], cwd=environment.ROOT) for command in commands
        )


def _python_of(comfyui: Path) -> str:
    venvs = [base / name for base in (comfyui, comfyui.parent) for name in ("venv", ".venv")]
    found = [comfyui.parent / "python_embeded" / "python.exe"]
    found += [folder / tail for folder in venvs for tail in ("bin/python", "Scripts/python.exe")]
    return str(next((path for path in found if path.is_file()), sys.executable))


if __name__ == "__main__":
    sys.exit(main())
