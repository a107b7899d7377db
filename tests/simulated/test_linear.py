"""Fused linear in ComfyUI's own models. The times are the paper clock's, so these tests guard counts."""

import counted_models
import pytest
import quantized
import simulated_gpu
import torch
from comfy_host import call, error_between, latent, pack, prompt
from denoisers import half_flux
from simulated_gpu import GPU

from rocm_ninodes.device.rates import Rates
from rocm_ninodes.selftest import paper

pytestmark = pytest.mark.gpu

FUSED = "fused linear"
QWEN = {"positive": prompt(32), "negative": prompt(32), "latent_image": latent(1, 16, 1, 16, 16), "cfg": 1.0}


def last():
    return pack("nodes.run.running").RECENT[-1]


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")


def test_with_a_lora_the_latent_is_as_near_to_fp32_as_stocks(forced):
    model = half_flux()
    model.add_patches({"diffusion_model.double_blocks.0.img_attn.proj.weight": (latent(128, 128)["samples"] / 9,)})
    inputs = {"model": model, "positive": prompt(), "negative": prompt(), "latent_image": latent(1, 16, 16, 16)}
    truth = call("NinodesKSampler", **inputs, steps=1, precision="fp32")["samples"]
    assert f"{FUSED} is not used, because it needs fp16 or bf16" in last().line
    stocks, ours = (call(node, **inputs, steps=1)["samples"] - truth for node in ("KSampler", "NinodesKSampler"))
    assert (FUSED in last().used, 0 < ours.norm() <= 1.1 * stocks.norm()) == (True, True)


@pytest.mark.parametrize("name", ["scaled fp8", "nvfp4", "Q8_0", "int8"])
def test_it_takes_whatever_weight_comfyui_dequantizes_and_leaves_int8(forced, monkeypatch, name):
    monkeypatch.setenv("ROCM_NINODES_KEPT_WEIGHTS_GB", "0")
    model, widths, run = quantized.denoiser(name), set(), pack("rocm_ninodes.operations.linear.fused").FusedLinear
    multiply = run.__call__
    monkeypatch.setattr(run, "__call__", lambda *given: widths.add(given[-1].shape[-1]) or multiply(*given))
    with simulated_gpu.counted() as count:
        ours = call("NinodesKSampler", model=model, steps=1, **QWEN)
    assert error_between(ours, call("KSampler", model=model, steps=1, **QWEN)) < 8 * torch.finfo(torch.bfloat16).eps
    assert (256 in widths, count.operators["fp8_linear"] > 0) == (name != "int8", name == "scaled fp8")


def test_it_stands_aside_for_another_packs_mode_and_says_so(forced):
    seen = []

    class Theirs(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Theirs():
        call("NinodesKSampler", model=quantized.denoiser("fp8"), steps=1, **QWEN)
    assert (torch.nn.functional.linear in seen, FUSED in last().used) == (True, False)
    assert "linear layers are left as they are, because another pack intercepts every layer" in last().line


def test_in_a_captured_graph_nothing_races_and_what_has_won_runs(monkeypatch, tmp_path):
    tuner = pack("rocm_ninodes.tuning.tuner").Tuner(pack("rocm_ninodes.store").Store(tmp_path / "races"), GPU)
    fused = pack("rocm_ninodes.operations.linear.fused").FusedLinear(pack("rocm_ninodes.hardware").describe(GPU), GPU)
    known = pack("nodes.host.quantized").dequantized_by_stock
    forms = pack("rocm_ninodes.operations.linear.routing").LinearForms(tuner, fused, {(1024, 1024): 99}, known)
    layers = torch.nn.ModuleList([quantized.operations_for("scaled fp8", torch.bfloat16).Linear(1024, 1024, False)])
    quantized.quantize(layers, "scaled fp8", torch.bfloat16)
    layer, x = layers.to(GPU)[0], torch.ones(1, 1024, dtype=torch.bfloat16, device=GPU)
    launches = []
    for capturing in (True, False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=capturing: answer)
        with simulated_gpu.counted() as count, forms:
            layer(x)
        assert not (capturing and count.waits)
        launches.append(count.operators["fp8_linear"])
    assert (launches[0], launches[2]) == (0, 1)


@pytest.mark.parametrize(
    ("name", "depth", "least"),
    [("Flux", {"depth": 4, "depth_single_blocks": 8}, 1.45), ("WAN 2.2 14B", {"num_layers": 2}, 1.7)],
)
def test_on_paper_a_pass_meets_its_target_against_slow_stock(monkeypatch, name, depth, least):
    monkeypatch.setattr(paper, "RATES", Rates(linear=24.5e12))
    monkeypatch.setattr(pack("rocm_ninodes.operations.linear.forms"), "_RACE_SHARE", 20)  # as with all of its layers
    (stock, _), (ours, _) = counted_models.sampling(counted_models.MODELS[name], **depth)
    assert (FUSED in last().used, stock / ours >= least) == (True, True), stock / ours
