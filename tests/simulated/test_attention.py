"""The fused attention in real models on the simulated gfx1151, and what it costs there on paper.

A time is the paper clock's, so a test of one guards counts.
"""

import pytest
import simulated_gpu
import torch
from comfy_host import call, error_between, latent, management, pack, prompt
from counted_decodes import check_counts, figures
from denoisers import flat, half_flux, sampling_inputs
from simulated_gpu import GPU, counted

from rocm_ninodes.selftest import paper

pytestmark = pytest.mark.gpu
FUSED = "fused attention"
fused, routing = pack("rocm_ninodes.operations.attention.fused"), pack("rocm_ninodes.operations.attention.routing")


def last():
    return pack("nodes.run.running").RECENT[-1]


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")


def inputs_for(model, **others):
    shape = (1, 16, 2, 4, 4) if "WAN" in type(model.model).__name__ else (1, 16, 4, 4)
    return {
        "model": model,
        "positive": prompt(),
        "negative": prompt(seed=2),
        "latent_image": latent(*shape),
        "steps": 2,
        "cfg": 2.0,
    } | others


def assert_as_stock(inputs, dtype):
    ours = flat(call("NinodesKSampler", **inputs))
    outcome = last()
    assert FUSED in outcome.choices, outcome.aside
    assert error_between(ours, flat(call("KSampler", **inputs))) < 8 * torch.finfo(dtype).eps
    return outcome


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("WAN", torch.float16), ("Flux", torch.bfloat16), ("SDXL", torch.float16)]
    + [(family, torch.bfloat16) for family in ("QwenImage", "LTXAV", "MiniMaxH3")],
)
def test_small_models_match_stock_through_the_interpreted_kernel(forced, flux, wan, family, dtype):
    known = {"WAN": wan, "Flux": flux}
    inputs = inputs_for(known[family], steps=1) if family in known else sampling_inputs(family, dtype) | {"steps": 1}
    with simulated_gpu.switched(references=False), counted() as count:
        outcome = assert_as_stock(inputs, dtype)
    assert count.operators["attention"] >= outcome.choices[FUSED]
    assert f"{FUSED} x" in outcome.line


@pytest.mark.parametrize("kind", ["LoRA", "fp8", "forecast", "dequantized"])
def test_it_works_with_other_weights_and_with_forecast_steps(forced, flux, monkeypatch, kind):
    model, steps = flux.clone(), 8 if kind == "forecast" else 1
    if kind == "LoRA":
        model.add_patches({"diffusion_model.double_blocks.0.img_attn.proj.weight": (latent(128, 128)["samples"] / 9,)})
    elif kind == "fp8":
        model = call("UNETLoader", unet_name="seeded_flux.safetensors", weight_dtype="fp8_e4m3fn")
    elif kind == "forecast":
        model = call("NinodesForecastSteps", model=model)
    else:  # as int8 and GGUF layers do: the weight is made at each call
        model.add_weight_wrapper(
            "diffusion_model.single_blocks.0.linear1.weight", lambda each: (each * 90).char().to(each.dtype) / 90
        )
    assert_as_stock(inputs_for(model, steps=steps), torch.bfloat16)


def test_a_nan_passes_through_it_to_the_guard_and_the_redo_in_fp32_says_why_it_stands_aside(forced):
    inputs = inputs_for(half_flux(1e5), steps=1)
    with simulated_gpu.switched(references=False), counted() as count:
        assert call("NinodesKSampler", **inputs)["samples"].isfinite().all()
    assert (count.operators["attention"] > 0, FUSED in last().choices, last().precision) == (True, False, "fp32")
    assert f"{FUSED} is not used, because it needs fp16 or bf16" in last().line


def test_a_model_that_calls_torch_directly_or_chooses_its_own_attention_is_reached(forced, flux, monkeypatch):
    import comfy.ldm.flux.math

    def direct(q, k, v, heads, **options):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", direct)
    assert_as_stock(inputs_for(flux), torch.bfloat16)
    choice = type("Choice", (), {"function": direct})
    monkeypatch.setattr(flux.model.diffusion_model, "comfy_attention", choice, raising=False)
    monkeypatch.setattr(routing.Router, "override", None)  # one would bypass the checkpoint's choice
    assert_as_stock(inputs_for(flux), torch.bfloat16)


def test_where_it_wins_its_race_the_log_and_the_report_name_it(flux, monkeypatch):
    monkeypatch.setattr(fused, "LEAST_SCORES", 1)
    call("NinodesReport")
    outcome = assert_as_stock(inputs_for(flux, latent_image=latent(1, 16, 96, 96), steps=1), torch.bfloat16)
    assert FUSED in outcome.used
    assert FUSED in outcome.line
    assert FUSED in call("NinodesReport")


def test_its_scratch_is_part_of_what_the_sampler_reserves(flux, monkeypatch):
    asked = []

    def record(models, load=management.load_models_gpu, **sizes):
        asked.append(sizes["memory_required"])
        load(models, **sizes)

    monkeypatch.setattr(management, "load_models_gpu", record)
    for mode in ("off", "auto"):
        monkeypatch.setenv("ROCM_NINODES_KERNELS", mode)
        call("NinodesKSampler", **inputs_for(flux, steps=1))
    assert asked[1] - asked[0] == pytest.approx(fused.SCRATCH_BYTES)


@pytest.mark.parametrize(("tokens", "heads"), [(33_600, 40), (4608, 24), (200_000, 2)])
def test_on_paper_launches_are_short_and_scratch_is_within_one_copy(tokens, heads):
    kernel = fused.FusedAttention(pack("rocm_ninodes.hardware").describe(GPU), GPU)
    with simulated_gpu.switched(shapes_only=True):
        q, out = (torch.empty(1, tokens, heads, 128, device=GPU, dtype=torch.float16).transpose(1, 2) for _ in range(2))
        assert kernel.objection(q, q, q) is None
        with counted() as count:
            kernel(q, q, q, out, None, None)
    assert max(step.seconds for step in count.steps) < 0.25
    assert count.peak_bytes <= min(fused.SCRATCH_BYTES, 2 * q.nbytes) + (4 << 20)
    assert 4 * q.numel() * tokens / count.seconds > (0.98 if tokens > 5000 else 0.93) * paper.RATES.fused_attention
    assert count.seconds // 1 <= count.waits.total() <= 2 + count.seconds // 0.25
    if tokens == 33_600:
        check_counts("attention of WAN 14B, 33,600 tokens", figures(count))


def test_on_paper_the_race_costs_a_small_share_of_one_wan_step(tmp_path):
    def stock(q, k, v, heads, **options):
        """At the rates that owners report for strided and for contiguous heads."""
        simulated_gpu.state.clock += 4 * q.numel() * k.shape[2] / (15e12 if k.is_contiguous() else 4e12)
        return torch.empty_like(q)

    kernel = fused.FusedAttention(pack("rocm_ninodes.hardware").describe(GPU), GPU)
    tuner = pack("rocm_ninodes.tuning.tuner").Tuner(
        pack("rocm_ninodes.store").Store(tmp_path / "a"), GPU, cautious=True
    )
    override, seconds = routing.Router(tuner, kernel, lambda attention: True).override(), []
    with simulated_gpu.switched(shapes_only=True):
        q = torch.empty(1, 33_600, 40, 128, device=GPU, dtype=torch.float16).transpose(1, 2)
        for _ in range(2):
            started = simulated_gpu.state.clock
            override(stock, q, q, q, 40, skip_reshape=True, skip_output_reshape=True)
            seconds.append(simulated_gpu.state.clock - started)
    step = 32 + 40 * seconds[1]  # its linear layers take 32 s at the paper rate
    print(f"the race takes {seconds[0] - seconds[1]:.1f} s, and a pass {step:.1f} s")
    assert (tuner.counts, seconds[0] - seconds[1] < 0.12 * step) == ({FUSED: 2}, True)
