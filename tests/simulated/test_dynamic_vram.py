"""ComfyUI's real dynamic patcher, with its pages and pinned copies."""

import gc
from types import SimpleNamespace

import dynamic_vram
import psutil
import pytest
import quantized
import simulated_gpu
import torch
from comfy_host import arguments, call, comfy, error_between, latent, management, pack, prompt
from simulated_gpu import GPU

pytestmark = pytest.mark.gpu

TINY, MB = "seeded_wan_vae_tiny.safetensors", 1 << 20
SAMPLES = latent(1, 16, 2, 8, 8)
SAMPLING = {"positive": prompt(length=16), "negative": prompt(length=16, seed=2), "steps": 2, "cfg": 2.0}


def last():
    return pack("nodes.run.running").RECENT[-1]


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

    monkeypatch.setattr(pack("nodes.host.survey"), "is_foreign", lambda value: False)
    with model.model.diffusion_model.register_forward_pre_hook(short_of_memory):
        call("NinodesKSampler", model=model, latent_image=SAMPLES, **SAMPLING)
    assert events[:3] == ["ran", "tidied", "ran"]


def paged(patcher):
    management.archive_model_dtypes(patcher.model)
    return comfy.model_patcher.ModelPatcherDynamic(patcher.model, GPU, patcher.offload_device)


def kept_bytes():
    return pack("nodes.kept.memory").cache_on(GPU).held()


@pytest.mark.parametrize("name", ["fp8", "scaled fp8"])
def test_a_paged_model_keeps_nothing_and_gives_stocks_latent_with_stocks_copies(turn_on, name):
    turn_on()
    plain = paged(quantized.denoiser(name))
    with_lora = quantized.with_lora(plain)
    inputs = {"positive": prompt(32), "negative": prompt(32), "latent_image": latent(1, 16, 1, 4, 4), "cfg": 1.0}

    def runs(node):
        """With another clone loaded in between, and after an eviction."""
        management.unload_all_models()
        results = []
        with simulated_gpu.counted() as count:
            for model in (with_lora, with_lora, plain, with_lora, None, with_lora):
                if model is None:
                    with_lora.partially_unload(torch.device("cpu"), 1e30)
                else:
                    results.append(call(node, model=model, steps=2, **inputs)["samples"])
        return results, count.waits["upload"]

    (expected, copies), (results, our_copies) = runs("KSampler"), runs("NinodesKSampler")
    assert all(map(torch.equal, results, expected))
    assert (our_copies <= copies, kept_bytes()) == (True, 0)
    assert [unused.lost for unused in last().aside if "pages" in unused.cause] == [False]


def test_a_paged_text_encoder_in_fp8_writes_from_its_bytes(turn_on, monkeypatch):
    turn_on()
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    clip = quantized.text_encoder("scaled fp8", **sizes, num_attention_heads=2, num_key_value_heads=1)
    clip.patcher = paged(clip.patcher)
    expected = clip.generate([1, 2, 3], max_length=4)
    with simulated_gpu.counted() as count:
        assert pack("nodes.kept.text").tune_clip(clip).generate([1, 2, 3], max_length=4) == expected
    assert (count.operators["fp8_linear"], kept_bytes(), last().used) == (4 * 7, 0, ["fused linear"])
