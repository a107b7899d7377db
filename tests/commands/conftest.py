import pytest
from places import COMFYUI, MODELS, SEEDED, lacks

from rocm_ninodes.commands.server import Host

if lacks("ComfyUI", (COMFYUI / "main.py").is_file()):
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def _models():
    Host(COMFYUI).write_seeded(MODELS, SEEDED)
