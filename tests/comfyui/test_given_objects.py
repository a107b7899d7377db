"""What another pack has put on a model, a guider, a text encoder, a VAE or an upscale model counts as in stock."""

import gc
import weakref
from types import MethodType

import pytest
import quantized
import torch
from comfy_host import call, comfy, error_between, latent, management, nodes, pack, prompt

INPUTS = {"positive": prompt(), "negative": prompt(seed=2), "latent_image": latent(1, 16, 1, 4, 4), "steps": 2}
WAN = {"unet_name": "seeded_wan.safetensors", "weight_dtype": "default"}
TINY = "seeded_wan_vae_tiny.safetensors"
ON = pack("nodes.setting").Setting(on=True)


def last():
    return pack("nodes.run.running").RECENT[-1]


def switched(name, **inputs):
    node = nodes.NODE_CLASS_MAPPINGS[name]
    return pack("nodes.switch.dispatch").run(name, ON, getattr(node(), node.FUNCTION), inputs)


@pytest.fixture
def theirs(wan):
    """A model with a LoRA that only its own method keeps from being merged."""
    model = wan.clone()
    key = "diffusion_model.head.head.weight"
    model.add_patches({key: (torch.ones_like(model.model.state_dict()[key]),)})
    model.patch_weight_to_device = MethodType(lambda self, *given, **options: None, model)
    yield model
    management.unload_all_models()


def sampled(node, model, **options):
    management.unload_all_models()
    if not node.endswith("CustomAdvanced"):
        return call(node, model=model, **INPUTS, **options)
    parts = {
        "guider": call("BasicGuider", model=model, conditioning=prompt()),
        "noise": call("RandomNoise"),
        "sampler": call("KSamplerSelect", sampler_name="euler"),
        "sigmas": call("BasicScheduler", model=model, scheduler="simple", steps=2),
    }
    return call(node, **parts, latent_image=INPUTS["latent_image"], **options)[0]


@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize("node", ["KSampler", "SamplerCustomAdvanced"])
def test_a_sampler_uses_the_very_model_and_leaves_it_as_it_was(theirs, node, precision):
    expected = sampled(node, theirs)
    before = dict(vars(theirs))
    assert error_between(sampled(node, theirs.clone()), expected) > 0.3
    assert error_between(sampled(f"Ninodes{node}", theirs, precision=precision), expected) < (
        1e-4 if precision == "auto" else 0.1
    )
    assert (last().steps.total, last().precision) == (2, "fp32" if precision == "auto" else precision)
    assert vars(theirs) == before
    assert not any(theirs.wrappers.values())


def test_a_sampler_that_fails_leaves_the_model_as_it_was(theirs):
    before = dict(vars(theirs))
    with pytest.raises(RuntimeError):
        call("NinodesKSampler", model=theirs, precision="bf16", **INPUTS | {"positive": prompt(7)})
    assert vars(theirs) == before


@pytest.mark.parametrize("node", ["NinodesTuneModel", "NinodesForecastSteps"])
def test_a_node_that_must_copy_a_model_loses_nothing_or_hands_it_on_and_says_why(wan, theirs, node, said):
    assert call(node, model=theirs) is theirs
    assert "its own patch_weight_to_device on the model" in said()
    marked = wan.clone()
    marked.blocks_to_swap = 20
    copy = call(node, model=marked)
    assert (copy.blocks_to_swap, any(copy.wrappers.values()), any(marked.wrappers.values())) == (20, True, False)


def test_a_changed_sampler_gets_the_very_model_under_the_switch(wan, monkeypatch):
    seen = []
    monkeypatch.setattr(
        nodes.KSampler, "sample", lambda self, model: seen.append((model, any(model.wrappers.values())))
    )
    switched("KSampler", model=wan)
    assert (seen, any(wan.wrappers.values())) == ([(wan, True)], False)


def test_a_model_from_the_switch_is_freed_when_a_pack_drops_its_weights():
    (model,) = switched("UNETLoader", **WAN)
    call("KSampler", model=model, **INPUTS)
    assert last().node == "NinodesTuneModel.sample"
    weights = weakref.ref(model.model)
    management.unload_all_models()
    model.model = None
    gc.collect()
    assert weights() is None
    model.model = torch.nn.Module()  # ComfyUI's finalizer expects one


def test_a_model_that_another_packs_loader_may_keep_is_not_altered(wan, monkeypatch, said):
    monkeypatch.setattr(comfy.sd, "load_diffusion_model", lambda *given, **options: wan)
    assert switched("UNETLoader", **WAN)[0] is wan
    assert ("untuned, because another pack has replaced" in said(), any(wan.wrappers.values())) == (True, False)


def test_what_a_changed_node_does_to_a_vae_happens_to_the_one_that_it_was_given(monkeypatch):
    def marking(self, vae, samples):
        vae.mark = 1
        return (vae.decode(samples["samples"]),)

    vae = call("VAELoader", vae_name=TINY)
    before = vars(vae).keys() | {"mark"}
    monkeypatch.setattr(nodes.VAEDecode, "decode", marking)
    switched("VAEDecode", vae=vae, samples=latent(1, 16, 1, 2, 2))
    assert (last().route, last().role, vars(vae).keys() - {"size"}) == ("ours", "decode", before - {"size"})


def test_a_vae_in_another_precision_is_loaded_by_its_own_patcher():
    vae, loads = call("VAELoader", vae_name=TINY), []
    vae.patcher.partially_load = lambda *a, own=vae.patcher.partially_load, **k: loads.append(1) or own(*a, **k)
    with vae.first_stage_model.decoder.register_forward_hook(lambda *given: None):
        call("NinodesVAEDecode", samples=latent(1, 16, 1, 2, 2), vae=vae, precision="bf16")
    assert (last().route, last().precision, bool(loads), vae.vae_dtype) == ("stock", "bf16", True, torch.float32)


def test_a_tuned_text_encoder_and_upscale_model_share_all_with_the_plain_ones():
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    clip = quantized.text_encoder("fp8", torch.float32, **sizes, num_attention_heads=2, num_key_value_heads=1)
    upscaler = call("UpscaleModelLoader", model_name="seeded_esrgan_shallow.safetensors")
    for plain, tuned in (
        (clip, pack("nodes.kept.text").tune_clip(clip)),
        (upscaler, pack("nodes.upscaling.stand_ins").tune_upscaler(upscaler)),
    ):
        tuned.mark = 1
        assert (type(tuned) is type(plain), plain.mark) == (False, 1)
