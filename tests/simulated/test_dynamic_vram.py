"""ComfyUI's real dynamic patcher, with its pages and pinned copies."""

import gc
from types import SimpleNamespace

import dynamic_vram
import psutil
import pytest
import quantized
import torch
from comfy_host import arguments, call, comfy, error_between, latent, management, pack, prompt
from simulated_gpu import GPU

pytestmark = pytest.mark.gpu

TINY, MB = "seeded_wan_vae_tiny.safetensors", 1 << 20
SAMPLES = latent(1, 16, 2, 8, 8)
SAMPLING = {"positive": prompt(length=16), "negative": prompt(length=16, seed=2), "steps": 2, "cfg": 2.0}


def last():
    return pack("nodes.run").RECENT[-1]


@pytest.fixture
def turn_on(monkeypatch):
    def turn():
        management.unload_all_models()
        monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic)
        monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
        monkeypatch.setattr(arguments, "disable_pinned_memory", False)
        monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 1 << 30)

    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    yield turn
    management.unload_all_models(), gc.collect()
    assert dynamic_vram.locked() == 0


def test_load_sample_and_decode_match_also_after_eviction(turn_on):
    expected = call("NinodesVAEDecode", samples=SAMPLES, vae=call("NinodesVAELoader", vae_name=TINY))
    turn_on()
    vae, model = call("NinodesVAELoader", vae_name=TINY), call("NinodesUNETLoader", unet_name="seeded_wan.safetensors")
    assert (vae.patcher.is_dynamic(), model.is_dynamic(), last().route) == (True, True, "stock")
    for _ in range(2):
        assert error_between(call("NinodesVAEDecode", samples=SAMPLES, vae=vae), expected) == 0
        assert (last().route, vae.patcher.loaded_size() > 0) == ("ours", True)
        vae.patcher.partially_unload(torch.device("cpu"), 1e30)
    ours, stock = (
        call(node, model=model, latent_image=SAMPLES, **SAMPLING) for node in ("NinodesKSampler", "KSampler")
    )
    assert error_between(ours, stock) < 4 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("held_in", ["pages", "pins"])
def test_a_resident_model_makes_room_for_the_exact_decode(turn_on, monkeypatch, held_in):
    turn_on()
    vae, model = call("NinodesVAELoader", vae_name=TINY), call("UNETLoader", unet_name="seeded_wan.safetensors")
    expected = call("NinodesVAEDecode", samples=SAMPLES, vae=vae)
    call("KSampler", model=model, latent_image=SAMPLES, **SAMPLING)
    held = model.loaded_size if held_in == "pages" else model.loaded_ram_size
    whole, pages = held(), model.loaded_size()
    assert whole > MB

    def free():  # as if this model were large enough to fill the machine
        return MB // 8 + (4 << 30) * (whole - held()) // whole

    if held_in == "pages":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *a: (free(), 24 << 30))
    else:
        host = SimpleNamespace(
            virtual_memory=lambda: psutil.virtual_memory()._replace(available=free(), total=32 << 30)
        )
        monkeypatch.setattr(pack("rocm_ninodes.hardware"), "psutil", host)
    assert error_between(call("NinodesVAEDecode", samples=SAMPLES, vae=vae), expected) == 0
    assert (last().route, last().details, last().warnings) == ("ours", ["tile 1024"], [])
    assert held() < whole
    assert held_in == "pages" or model.loaded_size() == pages


def test_before_a_redo_comes_what_comfyui_does_after_a_node(turn_on, monkeypatch):
    import comfy.model_prefetch

    turn_on()
    model, events = call("UNETLoader", unet_name="seeded_wan.safetensors"), []
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_prefetch_queues", lambda: events.append("tidied"))

    def short_of_memory(*given):
        events.append("ran")
        if len(events) == 1:
            raise torch.cuda.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(pack("nodes.foreign"), "is_foreign", lambda value: False)
    with model.model.diffusion_model.register_forward_pre_hook(short_of_memory):
        call("NinodesKSampler", model=model, latent_image=SAMPLES, **SAMPLING)
    assert events[:3] == ["ran", "tidied", "ran"]


@pytest.mark.parametrize("name", ["fp8", "scaled fp8"])
def test_kept_weights_are_what_a_paged_layer_uses_at_each_step_with_a_lora(turn_on, name):
    turn_on()
    plain = quantized.denoiser(name)
    management.archive_model_dtypes(plain.model)
    model = quantized.with_lora(comfy.model_patcher.ModelPatcherDynamic(plain.model, GPU, plain.offload_device))
    inputs = {"positive": prompt(32), "negative": prompt(32), "latent_image": latent(1, 16, 1, 4, 4), "cfg": 1.0}
    results = {}
    for node in ("KSampler", "NinodesKSampler"):
        management.unload_all_models()
        results[node] = [call(node, model=model, steps=3, **inputs)["samples"] for _ in range(2)]
    assert all(map(torch.equal, *results.values()))
    assert (
        last().choices[pack("nodes.kept.serving").GAIN] >= 3 * len(quantized.large(plain.model)) - 1
    )  # one is too small to page
