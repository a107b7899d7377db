"""The fixtures of the tests that run ComfyUI in their own process."""

import logging

import pytest
import torch
from places import COMFYUI, MODELS, SEEDED

from rocm_ninodes.commands.server import Host


@pytest.fixture(scope="session", autouse=True)
def seeded_models():
    Host(COMFYUI).write_seeded(MODELS, SEEDED)


@pytest.fixture(autouse=True)
def as_comfyui_runs_nodes(caplog):
    caplog.set_level(logging.INFO, "rocm_ninodes")
    with torch.inference_mode():
        yield


@pytest.fixture(autouse=True)
def _no_dead_models():
    """A test's closures may take a clone and its parent into one cycle. ComfyUI then collects before every load."""
    from comfy_host import management

    management.current_loaded_models[:] = [entry for entry in management.current_loaded_models if not entry.is_dead()]


@pytest.fixture
def said(caplog):
    """Returns what the pack has logged since the last call."""

    def read():
        text = "\n".join(record.getMessage() for record in caplog.records if record.name == "rocm_ninodes")
        caplog.clear()
        return text

    return read


@pytest.fixture
def gfx1151(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_PROFILE", "gfx1151")


@pytest.fixture
def tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    assert torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def cancel_at_progress(monkeypatch):
    """Presses Cancel at a node's second progress report. Returns the reports."""
    import comfy.model_management
    import comfy.utils

    reports = []

    def update(bar, value, total=None, preview=None):
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.current = value
        reports.append(value)
        comfy.model_management.interrupt_current_processing(len(reports) == 2)

    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", update)
    yield reports
    comfy.model_management.interrupt_current_processing(False)


def loaded(name, node_id, **inputs):
    @pytest.fixture(scope="session", name=name)
    def fixture(seeded_models):
        from comfy_host import call

        with torch.inference_mode():
            return call(node_id, **inputs)

    return fixture


vae = loaded("vae", "VAELoader", vae_name="seeded_flux_vae.safetensors")
wan_vae = loaded("wan_vae", "VAELoader", vae_name="seeded_wan_vae_narrow.safetensors")
flux = loaded("flux", "UNETLoader", unet_name="seeded_flux.safetensors")
wan = loaded("wan", "UNETLoader", unet_name="seeded_wan.safetensors")
sd15 = loaded("sd15", "CheckpointLoaderSimple", ckpt_name="seeded_sd15.safetensors")
