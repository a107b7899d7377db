"""Where another pack has changed what stock's node goes through, or has compiled the model, the result is stock's."""

import functools
import importlib
import sys

import pytest
import torch
from comfy_host import call, error_between, latent, management, nodes, on_one_host, pack, prompt

CLIP = "seeded_clip_l.safetensors"
LOADS = {
    "CheckpointLoaderSimple": {"ckpt_name": "seeded_flux.safetensors"},
    "UNETLoader": {"unet_name": "seeded_wan.safetensors"},
    "CLIPLoader": {"clip_name": CLIP},
    "DualCLIPLoader": {"clip_name1": CLIP, "clip_name2": CLIP, "type": "sd3"},
    "VAELoader": {"vae_name": "seeded_wan_vae_tiny.safetensors"},
}
attention = importlib.import_module("comfy.ldm.modules.attention")
BYPASSED = pack("nodes.host.bypassed").BYPASSED


def sampled(node, model, steps=1):
    shape = (1, 16, 2, 4, 4) if "WAN" in type(model.model).__name__ else (1, 16, 4, 4)
    conds = {"positive": prompt(), "negative": prompt(seed=2)}
    return call(node, model=model, latent_image=latent(*shape), steps=steps, cfg=2.0, **conds)


def public_calls(node, inputs):
    """The module-level functions of ComfyUI that a node goes through, and what it returns."""
    found = set()

    def note(frame, event, argument):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if (
            event == "call"
            and module.startswith("comfy.")
            and getattr(frame.f_globals.get(name), "__code__", None) is frame.f_code
        ):
            found.add(f"{module}:{name}")

    sys.setprofile(note)
    try:
        result = call(node, **inputs)
    finally:
        sys.setprofile(None)
    return found, result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", LOADS)
def test_a_twin_lists_all_that_it_goes_round_and_its_models_carry_what_stocks_do(name):
    (theirs, stock_parts), (ours, our_parts) = (public_calls(prefix + name, LOADS[name]) for prefix in ("", "Ninodes"))
    assert theirs - ours <= set(BYPASSED[name])
    for stock, part in zip(stock_parts, our_parts, strict=True):
        for expected, found in ((stock, part), (getattr(stock, "patcher", None), getattr(part, "patcher", None))):
            assert getattr(expected, "__dict__", {}).keys() <= getattr(found, "__dict__", {}).keys()
            assert getattr(expected, "cached_patcher_init", None) == getattr(found, "cached_patcher_init", None)


def test_a_pack_that_wraps_a_loading_function_gets_its_say(monkeypatch, said):
    import comfy.latent_formats
    import comfy.sd

    @functools.wraps(comfy.sd.load_diffusion_model)
    def theirs(*args, own=comfy.sd.load_diffusion_model, **kwargs):
        model = own(*args, **kwargs)
        model.model.latent_format = comfy.latent_formats.Flux()
        return model

    monkeypatch.setattr(comfy.sd, "load_diffusion_model", theirs)
    ours, stock = (call(f"{prefix}UNETLoader", **LOADS["UNETLoader"]) for prefix in ("Ninodes", ""))
    assert "because another pack has replaced comfy.sd.load_diffusion_model;" in said()
    assert error_between(sampled("NinodesKSampler", ours), sampled("KSampler", stock)) < 1e-5


@pytest.mark.parametrize("how", ["method", "class"])
@pytest.mark.parametrize("name", [*LOADS, "VAEDecode", "VAEEncodeTiled", "KSampler"])
def test_a_changed_stock_node_runs_inside_its_twin(monkeypatch, wan, wan_vae, name, how):
    node, marker = nodes.NODE_CLASS_MAPPINGS[name], object()
    theirs = lambda self, **inputs: (marker,) * len(node.RETURN_TYPES)  # noqa: E731
    if how == "method":
        monkeypatch.setattr(node, node.FUNCTION, theirs)
    else:
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, name, type("Theirs", (node,), {node.FUNCTION: theirs}))
    inputs = LOADS | {
        "VAEDecode": {"samples": latent(1, 16, 1, 2, 2), "vae": wan_vae},
        "VAEEncodeTiled": {"pixels": torch.zeros(1, 8, 8, 3), "vae": wan_vae},
        "KSampler": {"model": wan, "positive": [], "negative": [], "latent_image": latent(1, 16, 1, 2, 2)},
    }
    result = call(f"Ninodes{name}", **inputs[name])
    assert (result[0] if isinstance(result, tuple) else result) is marker


def test_a_model_that_has_just_been_dropped_does_not_stop_a_run(gfx1151, flux, monkeypatch):
    monkeypatch.setattr(
        management, "loaded_models", lambda own=management.loaded_models, **given: [None, *own(**given)]
    )
    assert error_between(sampled("NinodesKSampler", flux), sampled("KSampler", flux)) < 1e-5


@on_one_host
def test_a_model_on_several_gpus_samples_as_in_stock(wan, said, monkeypatch):
    import comfy.multigpu

    model = wan.clone()
    second = model.deepclone_multigpu(new_load_device=torch.device("cpu", 1))
    second.is_multigpu_base_clone = False
    model.set_additional_models("multigpu", [second])
    monkeypatch.setattr(comfy.multigpu, "set_torch_device", lambda device: None, raising=False)
    monkeypatch.setattr(management, "set_torch_device", lambda device: None, raising=False)
    monkeypatch.setattr(management, "current_loaded_models", [])  # stock's copy would stay there as a leak
    expected = sampled("KSampler", model, 2)
    assert torch.equal(sampled("NinodesKSampler", model, 2)["samples"], expected["samples"])
    assert "the model runs on several GPUs" in said()
