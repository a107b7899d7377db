"""With this folder on PYTHONPATH, a Python and every Python that it starts has the simulated gfx1151."""

import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
sys.path.append(str(Path(__file__).parents[1]))
import simulated_gpu

simulated_gpu.install()
