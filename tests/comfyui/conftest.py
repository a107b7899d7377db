import pytest
from comfy_fixtures import *  # noqa: F403
from places import COMFYUI, lacks
from switch_server import OFF, SWITCH, serve_with_another_pack

if lacks("ComfyUI", (COMFYUI / "main.py").is_file()):
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def running(seeded_models):
    with serve_with_another_pack() as server:
        assert server.call(SWITCH) == {**OFF, "fixed": []}
        yield server


@pytest.fixture
def server(running):
    """With the switch on."""
    running.call(SWITCH, {**OFF, "on": True})
    return running
