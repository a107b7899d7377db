"""A speed-up whose own code fails costs no render, while Cancel and the model's own errors pass."""

import pytest
from comfy_host import call, error_between, latent, management, pack, prompt

SETTING_UP = [
    ("nodes.sampling.attempts", "survey"),
    ("nodes.sampling.wrappers", "_with_headroom"),
    ("nodes.sampling.savings", "PromptReuse.objection"),
    ("nodes.sampling.savings", "SharedPass.attached"),
    ("nodes.sampling.savings", "AttentionRewrites.attached"),
    ("nodes.sampling.savings", "LinearLayers.concerns_model"),
    ("nodes.sampling.savings", "KeptWeights.concerns_model"),
]


def sampled(node, model):
    conds = {"positive": prompt(), "negative": prompt(seed=2), "cfg": 2.0}
    return call(node, model=model, latent_image=latent(1, 16, 2, 4, 4), steps=2, **conds)


def fail_in(monkeypatch, module, name, error):
    """Make a function of the pack raise, from within its own module."""
    failing = eval("lambda error: lambda *given, **named: (_ for _ in ()).throw(error)", vars(pack(module)))(error)
    monkeypatch.setattr(f"{pack(module).__name__}.{name}", failing)


def last():
    return pack("nodes.run.running").RECENT[-1]


def test_nothing_is_off_on_this_host():
    assert pack("nodes.host.needs").what_is_off() == []


@pytest.mark.parametrize(("module", "name"), SETTING_UP)
def test_sampling_goes_on_without_what_fails_to_set_up(wan, gfx1151, monkeypatch, said, module, name):
    fail_in(monkeypatch, module, name, AttributeError("gone"))
    assert error_between(sampled("NinodesKSampler", wan), sampled("KSampler", wan)) < 1e-5
    assert "the pack's own code failed (AttributeError: gone)" in last().line
    assert "Please report this" in said()


@pytest.mark.parametrize(("module", "name"), SETTING_UP)
def test_cancel_passes_from_there(wan, gfx1151, monkeypatch, module, name):
    fail_in(monkeypatch, module, name, management.InterruptProcessingException())
    with pytest.raises(management.InterruptProcessingException):
        sampled("NinodesKSampler", wan)


def test_the_models_own_error_passes(wan, monkeypatch, said):
    def forward(*given, **named):
        raise TypeError("the model's own")

    monkeypatch.setattr(wan.model.diffusion_model.head, "forward", forward)
    with pytest.raises(TypeError, match="the model's own"):
        sampled("NinodesKSampler", wan)
    assert "goes on without" not in said()


def test_stock_decodes_where_our_route_misses_a_name(wan_vae, monkeypatch):
    inputs = {"vae": wan_vae, "samples": latent(1, 16, 1, 2, 2)}
    fail_in(monkeypatch, "nodes.vae.route", "_route", AttributeError("gone"))
    assert error_between(call("NinodesVAEDecode", **inputs), call("VAEDecode", **inputs)) == 0
    assert (last().route, "gone" in last().reason) == ("stock", True)


def test_a_host_that_does_more_to_a_decode_than_to_scale_it_is_noticed(wan_vae, monkeypatch):
    kind = type(wan_vae)
    brighter = eval("lambda own: lambda vae, *given: own(vae, *given) + 0.1", kind.decode.__globals__)(kind.decode)
    monkeypatch.setattr(kind, "decode", brighter)
    monkeypatch.setattr(pack("nodes.vae.verification"), "_verdicts", {})
    inputs = {"vae": wan_vae, "samples": latent(1, 16, 1, 2, 2)}
    assert error_between(call("NinodesVAEDecode", **inputs), call("VAEDecode", **inputs)) == 0
    assert "does more to its result than to scale it" in last().reason
