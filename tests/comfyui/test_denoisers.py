"""The custom samplers, and what every sampler brings to any family of model."""

import functools
import types

import pytest
import torch
from comfy_host import IS_OLDEST, NinodesError, Operations, call, error_between, latent, nodes, pack, prompt
from denoisers import FAMILIES, flat, half_flux, sampling_inputs
from forcing import prefer

from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.capture.replay import replay
from rocm_ninodes.workflows.twins import WIDGETS

TUNER = pack("rocm_ninodes.tuning.tuner")


def last():
    return pack("nodes.run.running").RECENT[-1]


def flux_inputs(model, **others):
    conds = {"positive": prompt(), "negative": prompt(seed=2), "cfg": 2.0, "steps": 3}
    return {"model": model, **conds, "latent_image": latent(1, 16, 4, 4), **others}


def custom(node, inputs, noise=None, guider=None, **options):
    sigmas = call("BasicScheduler", model=inputs["model"], scheduler="simple", steps=inputs["steps"])
    parts = {"sampler": call("KSamplerSelect", sampler_name="euler"), "sigmas": sigmas[:-1], **options}
    guided = {name: inputs[name] for name in ("model", "positive", "negative", "cfg")}
    if node.endswith("Advanced"):
        guided = {"guider": guider or call("CFGGuider", **guided), "noise": noise or call("RandomNoise")}
    return call(node, **guided, **parts, latent_image=inputs["latent_image"])


def test_every_stock_node_that_samples_has_a_twin():
    def samples(node):
        required = node.INPUT_TYPES()["required"]
        return "latent_image" in required and ("guider" in required or {"model", "positive"} <= required.keys())

    stock = {name for name, node in nodes.NODE_CLASS_MAPPINGS.items() if "Sampler" in name and samples(node)}
    assert {name.removeprefix("Ninodes") for name in stock} == {name for name in WIDGETS if "Sampler" in name}


@pytest.mark.parametrize("node", ["SamplerCustom", "SamplerCustomAdvanced"])
def test_a_custom_sampler_gives_both_of_stocks_outputs_with_the_guard_and_the_precision(flux, gfx1151, node):
    ours, stock = (custom(name, flux_inputs(flux)) for name in (f"Ninodes{node}", node))
    assert list(map(error_between, ours, stock)) == [0, 0]
    assert error_between(*ours) > 0.01
    assert (last().node, last().route, last().work) == (f"Ninodes{node}", "ours", "2 steps on [1, 16, 4, 4]")

    inputs = flux_inputs(half_flux(1e5))
    redone = custom(f"Ninodes{node}", inputs)
    assert "redone in fp32" in last().warnings[0]
    with Operations() as seen:
        asked = custom(f"Ninodes{node}", inputs, precision="fp32")
    assert (seen.dtypes, list(map(error_between, redone, asked))) == ({torch.float32}, [0, 0])


def test_a_guider_stays_as_it_is_and_one_that_samples_by_itself_is_named(flux):
    guider = call("BasicGuider", model=flux, conditioning=prompt())
    guider.predict_noise = lambda *a, own=guider.predict_noise, **k: own(*a, **k) / 2  # bound to this very object
    results = [custom(f"{who}SamplerCustomAdvanced", flux_inputs(flux), guider=guider)[0] for who in ("Ninodes", "")]
    assert (error_between(*results), guider.model_patcher) == (0, flux)
    outer = types.SimpleNamespace(model_patcher=flux, sample=guider.sample)
    assert error_between(custom("NinodesSamplerCustomAdvanced", flux_inputs(flux), guider=outer)[0], results[0]) == 0
    assert last().route == "ours"
    outer.model_patcher = flux.clone()  # which is not the one that it samples with
    custom("NinodesSamplerCustomAdvanced", flux_inputs(flux), guider=outer)
    assert (last().route, "Tune Model" in last().reason) == ("stock", True)


@pytest.mark.parametrize("rewrite", ["contiguous heads", "grouped heads"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_newer_families_reach_both_attention_layouts(monkeypatch, family, rewrite):
    if IS_OLDEST and family == "MiniMaxH3":
        pytest.skip("this ComfyUI has no H3")
    for name in ("LAYOUT_TOKENS", "CACHE_BYTES"):
        monkeypatch.setattr(pack("rocm_ninodes.operations.attention.rewrites"), name, 1)
    prefer(monkeypatch, TUNER, rewrite)
    inputs, seen, rewrites = sampling_inputs(family), set(), pack("rocm_ninodes.operations.attention.rewrites")

    def noted(attention, q, k, v, *others, own=rewrites.Call):
        seen.add(q.ndim == 4 and all(each.is_contiguous() for each in (q, k, v)) and rewrite == "contiguous heads")
        return own(attention, q, k, v, *others)

    monkeypatch.setattr(pack("rocm_ninodes.operations.attention.routing"), "Call", noted)
    ours, stock = (flat(call(node, **inputs)) for node in ("NinodesKSampler", "KSampler"))
    assert error_between(ours, stock) < 1e-4
    assert last().choices.get(rewrite, 0) >= 2 or seen == {True}, "Qwen-Image's heads are contiguous as they come"


@pytest.fixture
def small_layers(monkeypatch, gfx1151):
    for name, value in {
        "LEAST_WEIGHTS": 1 << 14,
        "FEW_ROWS": 1,
        "COLLISION_BYTES": 512,
    }.items():
        monkeypatch.setattr(pack("rocm_ninodes.operations.linear.forms"), name, value)


def test_padded_linear_layers_give_stocks_latent_under_a_lora_and_a_cast(flux, small_layers, monkeypatch):
    form = "padded weight"
    prefer(monkeypatch, TUNER, form)
    patched = half_flux()
    patched.add_patches({"diffusion_model.double_blocks.0.img_attn.proj.weight": (latent(128, 128)["samples"] / 9,)})
    for model, bound in ((flux, 1e-5), (patched, 1e-2)):
        ours, stock = (call(node, **flux_inputs(model)) for node in ("NinodesKSampler", "KSampler"))
        assert error_between(ours, stock) < bound
        assert form in last().used
    assert torch._C._len_torch_function_stack() == 0


def test_races_are_captured_also_from_within_a_forecast(flux, small_layers, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "1"), monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    inputs = flux_inputs(call("NinodesForecastSteps", model=flux), steps=8)
    assert error_between(call("NinodesKSampler", **inputs), call("NinodesKSampler", **inputs)) == 0
    path = next(tmp_path.glob("*KSampler.pkl"))
    decisions = load_capture(path)["decisions"]
    assert any(each["arguments"]["key"].startswith("linear 128x") for each in decisions if each["name"] == "race")
    assert next(each for each in decisions if each["name"] == "headroom")["arguments"]["scratch"] > 0
    assert replay(path).mismatch is None


@pytest.mark.parametrize("gain", [1, 1e5], ids=["asked for", "redone"])
def test_easycache_in_fp32_is_close_to_its_run_in_16_bits(gain):
    def cached(model):
        return flux_inputs(call("EasyCache", model=model, reuse_threshold=3.0, start_percent=0.0), steps=10)

    result = call("NinodesKSampler", **cached(half_flux(gain)), precision="fp32" if gain == 1 else "auto")
    assert (last().precision, last().fidelity.name) == ("fp32", "APPROXIMATE")
    wide = half_flux(gain)
    wide.set_model_compute_dtype(torch.float32)
    assert error_between(result, call("KSampler", **cached(wide))) > 0.2
    wide.add_wrapper("diffusion_model", lambda executor, x, *others, **options: executor(x.clone(), *others, **options))
    assert error_between(result, call("KSampler", **cached(wide))) == 0
    assert gain > 1 or error_between(result, call("KSampler", **cached(half_flux()))) < 0.05


def passing_on(apply, given):
    return apply(given["input"], given["timestep"], **given["c"])


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, apply, given):
        return passing_on(apply, given) + torch.randn(given["input"].shape, generator=self.generator)


@pytest.mark.parametrize("place", ["wrapper", "object", "partial", "callback", "forward", "hook", "sampler", "stock's"])
def test_a_run_is_not_redone_under_a_patch_that_may_keep_state(place):
    model, options = half_flux(1e5), {}
    layer = model.model.diffusion_model.img_in
    if wrapper := {"wrapper": passing_on, "object": Noisy(), "partial": functools.partial(passing_on)}.get(place):
        model.set_model_unet_function_wrapper(wrapper)
    elif place == "callback":
        model.add_callback("on_pre_run", lambda patcher: None)
    elif place == "forward":
        layer.forward = lambda x, own=layer.forward: own(x)
    elif place == "hook":
        layer.register_forward_hook(lambda *arguments: None)
    elif place == "sampler":
        euler = call("KSamplerSelect", sampler_name="euler")
        options["sampler"] = type(euler)(lambda *a, **k: euler.sampler_function(*a, **k))
    else:
        model = call("APG", model=model)
    with pytest.raises(NinodesError, match="may keep state.*Set precision to fp32"):
        custom("NinodesSamplerCustom", flux_inputs(model), **options)
    if place != "stock's":  # whose running average now holds NaN
        assert (
            custom("NinodesSamplerCustom", flux_inputs(model), **options, precision="fp32")[0]["samples"]
            .isfinite()
            .all()
        )


def test_stocks_own_patches_and_our_features_allow_a_redo(small_layers):
    model = call("RescaleCFG", model=call("ModelSamplingSD3", model=call("EasyCache", model=half_flux(1e5))))
    call("NinodesKSampler", **flux_inputs(call("NinodesForecastSteps", model=model)))
    assert "redone in fp32" in last().warnings[0]


def test_video_with_audio_takes_no_noise_names_its_parts_and_refuses_plain_noise():
    inputs = sampling_inputs("LTXAV")
    result = call("NinodesKSamplerAdvanced", **inputs, add_noise="disable", scheduler="simple")
    assert last().work == "2 steps on video [1, 128, 2, 3, 3] and audio [1, 8, 5, 16]"
    parts = {"sampler": call("KSamplerSelect", sampler_name="euler"), "latent_image": inputs["latent_image"]}
    parts["guider"] = call("CFGGuider", **{name: inputs[name] for name in ("model", "positive", "negative", "cfg")})
    parts["sigmas"] = call("BasicScheduler", model=inputs["model"], scheduler="simple", steps=2)
    assert torch.equal(flat(result), flat(call("SamplerCustomAdvanced", noise=call("DisableNoise"), **parts)[0]))
    plain = types.SimpleNamespace(seed=0, generate_noise=lambda given: torch.ones(given["samples"].shape))
    with pytest.raises(NinodesError, match="holds video .* and audio .* use RandomNoise"):
        call("NinodesSamplerCustomAdvanced", noise=plain, **parts)


@pytest.mark.parametrize("node", ["VAEEncode", "VAEEncodeTiled"])
def test_the_encode_twins_give_the_whole_encode_or_stocks_own_tiles(wan_vae, monkeypatch, node):
    inputs = {"pixels": latent(5, 80, 72, 3)["samples"].sigmoid(), "vae": wan_vae}
    assert error_between(call(f"Ninodes{node}", **inputs, tile_size=64), call("VAEEncode", **inputs)) < 1e-4
    assert last().summary.startswith("exact WAN 2.1 encode")
    monkeypatch.setitem(wan_vae.first_stage_model.encoder._forward_hooks, 99, lambda *arguments: None)
    inputs |= {"tile_size": 64, "overlap": 32} if "Tiled" in node else {}
    assert error_between(call(f"Ninodes{node}", **inputs), call(node, **inputs)) == 0
