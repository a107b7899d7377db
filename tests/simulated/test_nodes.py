"""Every node on the simulated gfx1151, with the races on. Kernels are launched as their references."""

import pytest
import torch
from comfy_host import NinodesError, call, error_between, latent, management, newer_video_vae, nodes, pack, prompt
from every_node import inputs_by_node
from places import SEEDED_MIXED
from simulated_gpu import GPU, counted

from rocm_ninodes.accuracy import EXACT
from rocm_ninodes.capture.replay import Settings, replay

pytestmark = pytest.mark.gpu

BOUNDS = {"auto": EXACT, "mixed": SEEDED_MIXED}


def last():
    return pack("nodes.run.running").RECENT[-1]


def in_fp32(vae):
    import comfy.sd

    return comfy.sd.VAE({name: weight.cpu() for name, weight in vae.get_sd().items()}, dtype=torch.float32)


@pytest.fixture(scope="module")
def checkpoint():
    with torch.inference_mode():
        return call("NinodesCheckpointLoaderSimple", ckpt_name="seeded_flux_narrow.safetensors")


def test_every_node_runs_and_the_weights_reach_the_device(said, wan):
    conds = {"positive": prompt(length=32), "negative": prompt(length=32, seed=2)}
    sampling = {"model": wan, **conds, "latent_image": latent(1, 16, 2, 4, 4), "steps": 2}
    inputs = inputs_by_node(sampling, {"ckpt_name": "seeded_flux_narrow.safetensors", "precision": "mixed"})
    assert inputs.keys() == {name for name in nodes.NODE_CLASS_MAPPINGS if name.startswith("Ninodes")}
    results = {}
    for name in inputs:
        results[name] = call(name, **inputs[name])
        assert (last().node, last().route, last().profile, last().warnings) == (name, "ours", "gfx1151", [])
    assert "Simulated gfx1151" in results["NinodesReport"]
    assert results["NinodesUNETLoader"].load_device == GPU
    assert error_between(results["NinodesKSampler"], call("KSampler", **sampling)) < 4 * torch.finfo(torch.float16).eps
    ours, stock = (
        call("CLIPTextEncode", clip=each, text="a cliff")[0][0]
        for each in (results["NinodesCLIPLoader"], call("CLIPLoader", **inputs["NinodesCLIPLoader"]))
    )
    assert error_between(ours, stock) == 0


def test_a_model_that_is_read_straight_to_the_device_equals_stocks(monkeypatch, flux):
    monkeypatch.setattr(management, "unet_offload_device", lambda: GPU)
    ours = call("NinodesUNETLoader", unet_name="seeded_flux.safetensors").model.diffusion_model.state_dict()
    assert {each.device for each in ours.values()} == {GPU}
    assert all(
        torch.equal(ours[name].cpu(), each.cpu()) for name, each in flux.model.diffusion_model.state_dict().items()
    )


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.no_cover
def test_pictures_and_clips_match_stocks_fp32_both_ways(checkpoint, wan_vae, monkeypatch, precision, kernels):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", kernels)
    library = torch.backends.cuda.preferred_blas_library()
    for vae, samples in ((checkpoint[2], latent(1, 16, 6, 7)), (wan_vae, latent(1, 16, 2, 6, 7))):
        plain, tuned = in_fp32(vae), call("NinodesTuneVAE", vae=vae, precision=precision, tile_size=48)
        with counted() as count:
            pixels = call("NinodesVAEDecode", samples=samples, vae=tuned)
        assert error_between(pixels, call("VAEDecode", samples=samples, vae=plain)) < BOUNDS[precision]
        assert (last().route, last().precision) == ("ours", precision.replace("auto", "fp32"))
        assert "it lost the race" in str(last().candidates)
        assert "it failed its check" not in str(last().candidates)
        assert any(name.startswith("fused") for name in last().choices) == (kernels == "auto")
        assert "cublas" in count.libraries
    assert error_between(tuned.encode(pixels), plain.encode(pixels)) < 2 * BOUNDS[precision]
    assert torch.backends.cuda.preferred_blas_library() == library


@pytest.mark.parametrize("family", ["LTX-2", "HunyuanVideo 1.5"])
def test_the_newer_video_families_run_on_the_kernels(wan_vae, monkeypatch, family):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")
    vae = newer_video_vae(family, in_fp32(wan_vae))
    vae.first_stage_model.float()
    vae.vae_dtype, samples = torch.float32, latent(1, vae.latent_channels, 2, 2, 2)
    expected = call("VAEDecode", samples=samples, vae=vae)
    for precision, bound in BOUNDS.items():
        assert error_between(call("NinodesVAEDecode", samples=samples, vae=vae, precision=precision), expected) < bound
        assert any(name.startswith("fused") for name in last().choices)


def test_a_forecast_runs(flux):
    inputs = {"positive": prompt(), "negative": prompt(), "latent_image": latent(1, 16, 4, 4), "steps": 8, "cfg": 1.0}
    call("KSampler", model=call("NinodesForecastSteps", model=flux), **inputs)
    assert last().steps.real == 4


def test_mixed_says_when_it_gains_nothing(checkpoint, monkeypatch):
    call("NinodesVAEDecode", samples=latent(1, 16, 2, 2), vae=checkpoint[2], precision="mixed")
    assert "not faster than fp32 here" in last().warnings[0]
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")
    call("NinodesVAEDecode", samples=latent(1, 16, 2, 2), vae=checkpoint[2], precision="mixed")
    assert not last().warnings


def test_a_capture_of_mixed_replays_on_either_device(checkpoint, monkeypatch, tmp_path):
    for name, value in {"DEBUG": "1", "CAPTURE_DIR": str(tmp_path), "KERNELS": "force"}.items():
        monkeypatch.setenv(f"ROCM_NINODES_{name}", value)
    call("NinodesVAEDecode", samples=latent(1, 16, 3, 2), vae=checkpoint[2], precision="mixed")
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    for device in ("cuda", "cpu"):
        verdict = replay(next(tmp_path.glob("*.pkl")), Settings(device=device))
        assert verdict.mismatch is None
        assert 1e-5 < verdict.error < SEEDED_MIXED


def test_a_nan_step_is_noticed_without_a_wait_for_each_step(flux):
    inputs = {"model": flux, "negative": prompt(), "latent_image": latent(1, 16, 4, 4), "steps": 6, "cfg": 1.0}
    waits = []
    for node in ("KSampler", "KSampler", "NinodesKSampler"):
        with counted() as count:
            call(node, positive=prompt(), **inputs)
        waits.append(count.waits.total())
    assert waits[2] - waits[1] <= 6
    with pytest.raises(NinodesError, match=r"at step 1 of 6 .* positive prompt holds NaN"):
        call(
            "NinodesKSampler", positive=[[prompt()[0][0], {"pooled_output": torch.full((1, 768), torch.nan)}]], **inputs
        )


def test_a_redone_run_that_runs_out_of_memory_is_still_tried_unbatched(flux, monkeypatch):
    own = type(flux.model)._apply_model

    def failing(model, x, *others, **options):
        wide = model.manual_cast_dtype == torch.float32
        if wide and len(x) > 1:
            raise torch.cuda.OutOfMemoryError("HIP out of memory")
        return own(model, x, *others, **options) * (1 if wide else torch.nan)

    monkeypatch.setattr(type(flux.model), "_apply_model", failing)
    call("NinodesKSampler", model=flux, positive=prompt(), negative=prompt(), latent_image=latent(1, 16, 2, 2), steps=1)
    assert (last().precision, last().details, len(last().warnings)) == ("fp32", ["conditions unbatched"], 2)
