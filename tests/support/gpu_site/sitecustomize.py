"""With this folder on PYTHONPATH, a Python and every Python that it starts has the simulated gfx1151.

Its kernels go through Triton's interpreter. With SIMULATED_HIP set there is no Triton, and the shipped ones run.
With SIMULATED_DYNAMIC_VRAM set, ComfyUI's --enable-dynamic-vram works.
"""

import importlib
import os
import sys
from pathlib import Path

if "SIMULATED_HIP" in os.environ:
    sys.modules["triton"] = None
else:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
sys.path.append(str(Path(__file__).parents[1]))
import simulated_gpu

simulated_gpu.install()
if "SIMULATED_DYNAMIC_VRAM" in os.environ:
    importlib.import_module("dynamic_vram").install()
