"""Kept weights on the device. The times are the paper clock's, so these tests guard counts."""

import counted_weights
import pytest
import quantized
import simulated_gpu
import torch
from comfy_host import call, comfy, latent, management, pack, prompt
from counted_models import MODELS, WAN, empty_chip, sampling_inputs
from simulated_gpu import GB, GPU

pytestmark = pytest.mark.gpu

CPU = torch.device("cpu")
GAIN = pack("nodes.kept.serving").GAIN
INPUTS = {"positive": prompt(32), "negative": prompt(32, seed=2), "latent_image": latent(1, 16, 1, 4, 4), "steps": 2}


def last():
    return pack("nodes.run.running").RECENT[-1]


@pytest.mark.parametrize("name", ["fp8", "scaled fp8", "int8", "Q4_K"])
def test_the_device_holds_each_format_and_gives_stocks_latent(name):
    model = quantized.with_lora(quantized.denoiser(name))
    ours, stock = (call(node, model=model, **INPUTS)["samples"] for node in ("NinodesKSampler", "KSampler"))
    assert {layer.weight.device for layer in quantized.large(model.model).values()} == {GPU}
    assert (stock.isfinite().all(), torch.equal(ours, stock)) == (True, True)
    assert (GAIN in last().choices) == (name != "int8")


@pytest.mark.parametrize(("case", "target"), [*zip(quantized.CASES.values(), (0.4, 0.8, 0.85), strict=True)])
def test_on_paper_a_warm_pass_meets_its_target_and_a_first_one_is_no_slower(case, target):
    stock, first, warm, *_ = counted_weights.qwen_passes(*case, layers=3)
    assert (warm <= target * stock, first <= 1.05 * stock) == (True, True), (stock, first, warm)


def test_on_paper_a_token_is_read_from_its_bytes_with_nothing_kept():
    """Each layer saves as much, so two layers tell what the real 36 take."""
    (stock_1, _, warm_1, *_), (stock_2, first, warm_2, held, _) = (counted_weights.text_tokens(n, 4) for n in (1, 2))
    assert (first <= 1.05 * stock_2, held) == (True, 0)
    assert warm_1 + 35 * (warm_2 - warm_1) <= 0.35 * (stock_1 + 35 * (stock_2 - stock_1))


def wan_14b():
    """One real layer. Ballast, which each pass goes through, makes up the other 39 layers' weights."""
    model = quantized.denoiser("fp8", "WAN21_T2V", WAN | {"num_layers": 1}, device=GPU)
    network = model.model.diffusion_model
    network.ballast = ballast(13.7e9)
    network.head.register_forward_pre_hook(
        lambda _, args: [layer(args[0][:, :1]) for layer in network.ballast] and None
    )
    return offloaded(model.model)


def ballast(weights, count=12):
    width = int(weights / count / 5120)
    layers = torch.nn.ModuleList(comfy.ops.manual_cast.Linear(5120, width, False, GPU) for _ in range(count))
    quantized.quantize(layers, "fp8", torch.bfloat16, GPU)
    return layers


def offloaded(model):
    management.archive_model_dtypes(model.cpu())
    model.device = CPU
    return comfy.model_patcher.CoreModelPatcher(model, GPU, CPU)


def test_a_long_clip_in_fp8_keeps_nothing(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    with empty_chip():
        model = quantized.denoiser("fp8", "WAN21_T2V", WAN | {"num_layers": 8}, device=GPU)
        call("NinodesKSampler", model=model, steps=2, **sampling_inputs(MODELS["WAN 2.2 14B"]))
        assert (last().kept_bytes, GAIN in last().choices) == (0, False)
        assert any("under 5%" in unused.cause for unused in last().aside)


@pytest.mark.parametrize("gigabytes", [32, 64, 128])
@pytest.mark.no_cover
def test_two_wan_14b_models_a_text_encoder_and_a_decode_load_as_without_them(gigabytes, monkeypatch):
    """The ballast sees one token, so keeping it pays, as it would for a picture."""
    monkeypatch.setattr(pack("nodes.kept.serving"), "runs_within", lambda *given: False)
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    vae = call("VAELoader", vae_name="seeded_wan_vae_tiny.safetensors")
    inputs = sampling_inputs(MODELS["WAN 2.2 14B"]._replace(latents=[(1, 16, 1, 80, 80)]))

    def two_prompts(cap):
        """What is loaded after each node, what is kept, and the fullest that the memory gets."""
        monkeypatch.setenv("ROCM_NINODES_KEPT_WEIGHTS_GB", cap)
        management.unload_all_models()
        loaded, kept = [], []
        with simulated_gpu.counted() as count:
            for node in 2 * [encoder, *models, vae]:
                if node is encoder:
                    management.load_models_gpu([encoder], memory_required=GB)
                    [layer(torch.zeros(1, 5120, device=GPU)) for layer in encoder.model]
                elif node is vae:
                    whole = vae.memory_used_decode((1, 16, 21, 80, 80), vae.vae_dtype)
                    management.load_models_gpu([vae.patcher], memory_required=whole)
                    torch.empty(int(whole / 2.73), dtype=torch.uint8, device=GPU)  # without ComfyUI's margin for AMD
                else:
                    call("NinodesKSampler", model=node, steps=1, **inputs)
                    assert (last().warnings, [unused for unused in last().aside if "run out" in unused.cause]) == (
                        [],
                        [],
                    )
                    kept.append((last().kept_bytes / GB, last().choices.get(GAIN, 0)))
                loaded.append([round(patcher.loaded_size() / GB, 1) for patcher in (encoder, *models)])
        return loaded, kept, count.peak_bytes + count.before

    with empty_chip():
        encoder, models = offloaded(ballast(6.7e9)), [wan_14b(), wan_14b()]
    with empty_chip(gigabytes * GB):
        (expected, _, usual_peak), (loaded, kept, peak) = two_prompts("0"), two_prompts("")
        management.unload_all_models()
    assert loaded == expected
    assert peak <= max(usual_peak, 0.9 * gigabytes * GB)
    assert gigabytes == 32 or kept[0][0] > 0
    if gigabytes == 128:
        assert [(size > 26, uses > 0) for size, uses in kept] == [(True, False)] * 2 + [(True, True)] * 2
