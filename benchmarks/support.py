"""Running a module of tests/support, which loads ComfyUI, in a process of its own."""

import os
import subprocess
import sys
import tempfile

from tools import environment
from tools.check import SIMULATION


def run_support(module: str, *arguments: str, simulated: bool = True) -> None:
    """With no stored races, and away from the pack's folder, whose `nodes` would hide ComfyUI's."""
    paths = [SIMULATION["PYTHONPATH"]] * simulated + [str(environment.ROOT / "tests" / "support")]
    with tempfile.TemporaryDirectory() as cache:
        settings = {**os.environ, **(SIMULATION if simulated else {}), "PYTHONPATH": os.pathsep.join(paths)}
        settings |= {"ROCM_NINODES_CACHE_DIR": cache, "TQDM_DISABLE": "1"}
        subprocess.run([sys.executable, "-m", module, *arguments], env=settings, cwd=cache, check=True)
