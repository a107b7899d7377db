"""Whatever a pack does to stock's VAE or MODEL gives the same result on ours, before or after our first run."""

import copy
import functools

import pytest
import torch
from comfy_host import call, error_between, latent, on_one_host, pack, prompt
from torch.nn import functional as F

TINY = "seeded_wan_vae_tiny.safetensors"


def wrap_method(vae, patch):
    vae = copy.copy(vae)
    vae.decode = functools.wraps(vae.decode)(lambda z, own=vae.decode: 1 - own(z))
    return vae


def subclass(vae, patch):
    class Theirs(type(vae)):
        def decode(self, z):
            return super().decode(z) * self.gain()

        def gain(self):
            return 0.5

    vae = copy.copy(vae)
    vae.__class__ = Theirs
    return vae


def subclass_of_a_helper(vae, patch):
    vae = copy.copy(vae)
    vae.__class__ = type("Theirs", (type(vae),), {"process_output": lambda self, image: image.div_(9)})
    del vae.process_output
    return vae


def wrap_class(vae, patch):
    own = type(vae).decode
    patch.setattr(type(vae), "decode", lambda self, z: own(self, z).flip(3))
    return vae


def wrap_stocks_class(vae, patch):
    import comfy.sd

    own = comfy.sd.VAE.decode
    patch.setattr(comfy.sd.VAE, "decode", functools.wraps(own)(lambda self, z: own(self, z).flip(2)))
    return vae


def swap_function(vae, patch):
    def seamless(x, weight, bias, stride, padding, *rest, own=F.conv2d):
        return own(F.pad(x, [padding[0]] * 4, "circular"), weight, bias, stride, 0, *rest)

    patch.setattr(F, "conv2d", seamless)
    return vae


def swap_layer_class(vae, patch):
    own = torch.nn.Conv2d._conv_forward  # it acts only on what is larger than our trial
    patch.setattr(torch.nn.Conv2d, "_conv_forward", lambda self, x, *r: own(self, x, *r) * (1 - (x.shape[3] > 40) / 2))
    return vae


def swap_attention(vae, patch):
    patch.setattr(F, "scaled_dot_product_attention", F.scaled_dot_product_attention.__call__)
    return vae


def hook_every_layer(vae, patch):
    def halve(module, given, out):
        return out / 2 if isinstance(module, torch.nn.Upsample) else None

    patch.setitem(torch.nn.modules.module._global_forward_hooks, 99, halve)
    return vae


def rebuild(vae, patch):
    return type(vae)(sd=vae.get_sd())


def put_back(vae, patch):
    patch.setattr(vae, "decode", vae.decode)
    return vae


def deep_copy(vae, patch):
    return copy.deepcopy(vae)


@on_one_host
@pytest.mark.parametrize(
    ("change", "engine_runs"),
    [
        *((each, True) for each in (wrap_method, subclass, subclass_of_a_helper, wrap_class, swap_attention)),
        *((each, True) for each in (rebuild, put_back, deep_copy)),
        *((each, False) for each in (wrap_stocks_class, swap_function, swap_layer_class, hook_every_layer)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_vae_gives_what_stock_would(said, change, engine_runs):
    samples, (stock, ours) = latent(1, 16, 2, 3, 6), (call(f"{who}VAELoader", vae_name=TINY) for who in ("", "Ninodes"))
    plain = call("NinodesVAEDecode", samples=samples, vae=ours)
    with pytest.MonkeyPatch.context() as patch:
        expected = call("VAEDecode", samples=samples, vae=change(stock, patch))
    with pytest.MonkeyPatch.context() as patch:
        changed = change(ours, patch)
        for node, vae in (("VAEDecode", changed), ("NinodesVAEDecode", changed), ("VAEDecode", None)):
            vae = vae or call("NinodesTuneVAE", vae=changed)
            said()
            assert error_between(call(node, samples=samples, vae=vae), expected) < 1e-4
            assert ("exact WAN" in said()) == engine_runs
    assert error_between(call("NinodesVAEDecode", samples=samples, vae=ours), plain) == 0


def test_an_image_vae_on_a_video_vaes_layers_is_left_to_stock(wan_vae):
    other = copy.copy(wan_vae)
    other.latent_dim = 2
    with pytest.raises(pack("rocm_ninodes.errors").UnsupportedError, match="arranges them in another way"):
        pack("nodes.host.vae_structure").recognise(other, "decode")


@pytest.mark.parametrize("place", ["linear", "class", "apply_model", "subclass"])
def test_a_model_gives_what_stock_would(wan, monkeypatch, said, place):
    calls, model = [], wan.clone()
    inputs = {"positive": prompt(length=16), "negative": prompt(length=16, seed=2), "steps": 3, "cfg": 2.0}
    inputs["latent_image"] = latent(1, 16, 1, 4, 4)
    call("NinodesKSampler", model=model, **inputs)

    def drifting(own):
        return lambda *a, **k: calls.append(1) or own(*a, **k) * (1 + len(calls) / 999)

    if place == "subclass":
        model.__class__ = type("Theirs", (type(model),), {})
    elif place == "apply_model":
        monkeypatch.setitem(vars(model.model), "apply_model", drifting(model.model.apply_model))
    else:
        owner, name = (F, "linear") if place == "linear" else (torch.nn.Linear, "forward")
        monkeypatch.setattr(owner, name, drifting(getattr(owner, name)))
    said()
    results = [calls.clear() or call(node, model=model, **inputs) for node in ("NinodesKSampler", "KSampler")]
    assert error_between(*results) < 1e-4
    assert ("prompt work is not reused" in said()) == (place != "subclass")
