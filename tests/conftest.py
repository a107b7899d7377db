import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from places import SIMULATED

# Last on the path: this folder's `nodes` must never hide ComfyUI's.
sys.path.append(str(Path(__file__).parents[1]))
sys.dont_write_bytecode = True

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-renames", action="store_true", help="rename each of ComfyUI's names, and not a seeded few")
    parser.addoption("--kills", type=int, default=1, help="how often to kill a server in the middle of a run")


def pytest_collection_finish():
    """A full collection would otherwise take 0.4 s to go through what torch and ComfyUI have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ROCM_NINODES_") and "WORK" not in name]:
            patch.delenv(name)
        patch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ROCM_NINODES_SMALL_PICTURE", "0")  # tests use tiny pictures, and are about the engine
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """Torch's layers draw their first weights from its global generator."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def cli(capsys):
    """Runs the command line, and returns its status and all that it printed."""
    from rocm_ninodes.cli import main

    def run(*words):
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return run


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on the CPU and on a GPU if there is one, or on the simulated GPU alone."""
    if "device" in metafunc.fixturenames:
        import torch

        names = ["cpu"] * (not SIMULATED) + ["cuda"] * torch.cuda.is_available()
        marks = {"cpu": (), "cuda": pytest.mark.gpu}
        devices = [
            pytest.param(torch.device(name, 0) if name == "cuda" else torch.device(name), id=name, marks=marks[name])
            for name in names
        ]
        metafunc.parametrize("device", devices, scope="session")
