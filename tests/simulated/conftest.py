"""These tests need a Python that has the simulated gfx1151. `python -m tools.check --simulated` starts one."""

import importlib

import pytest
from comfy_fixtures import *  # noqa: F403
from places import SIMULATED

if not SIMULATED:
    collect_ignore_glob = ["*"]
else:
    importlib.import_module("dynamic_vram").install()


@pytest.fixture(autouse=True)
def _references_in_place_of_the_interpreter():
    import simulated_gpu

    with simulated_gpu.switched(references=True):
        yield
