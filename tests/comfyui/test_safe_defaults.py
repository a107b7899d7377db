"""Inputs that would give a wrong picture or a leak under default settings."""

import pytest
import torch
from comfy_host import BASE, NinodesError, call, error_between, latent, newer_video_vae, pack, prompt, seeded
from places import MODELS
from safetensors.torch import load_file, save_file

from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.vae.plain import run_plainly

SAMPLING = {"positive": prompt(), "negative": prompt(), "latent_image": latent(1, 16, 2, 2), "steps": 1}


def lacking(folder, weights, *names):
    assert set(names) <= weights.keys()
    save_file(
        {key: each for key, each in weights.items() if key not in names}, BASE / "models" / folder / "lacks.safetensors"
    )
    return "lacks.safetensors"


@pytest.mark.parametrize("name", ["decoder.up.1.block.0.conv1.weight", "encoder.mid.attn_1.q.bias"])
def test_a_checkpoints_vae_stops_at_a_missing_weight_when_that_half_is_used(name):
    file = lacking("checkpoints", load_file(MODELS / "checkpoints" / "seeded_flux.safetensors"), f"vae.{name}")
    vae = call("NinodesCheckpointLoaderSimple", ckpt_name=file)[2]
    halves = {
        "decoder": ("VAEDecode", {"samples": latent(1, 16, 1, 1)}),
        "encoder": ("VAEEncode", {"pixels": torch.rand(1, 16, 16, 3)}),
    }
    for half, (node, inputs) in halves.items():
        for each in (node, f"Ninodes{node}"):
            if name.startswith(half):
                with pytest.raises(NinodesError, match=f"{file} lacks the weights {name}"):
                    call(each, vae=vae, **inputs)
            else:
                call(each, vae=vae, **inputs)
                assert pack("nodes.run.running").RECENT[-1].summary.startswith("exact")


def test_a_vae_file_stops_at_a_weight_that_its_encoder_lacks():
    vae = call("NinodesVAELoader", vae_name=lacking("vae", seeded.wan_vae(8), "conv1.bias"))
    call("VAEDecode", samples=latent(1, 16, 1, 1, 1), vae=vae)
    with pytest.raises(NinodesError, match=r"lacks the weights conv1\.bias"):
        call("VAEEncode", pixels=torch.rand(1, 16, 16, 3), vae=vae)


def test_a_denoiser_stops_at_a_missing_weight_only_if_it_runs_that_layer():
    model = call("NinodesUNETLoader", unet_name=lacking("diffusion_models", seeded.flux(), "txt_in.bias"))
    with pytest.raises(NinodesError, match=r"lacks the weights txt_in\.bias"):
        call("KSampler", model=model, **SAMPLING)


def test_a_text_encoder_stops_at_a_missing_weight_but_not_at_its_projection():
    weights, name = (
        load_file(MODELS / "text_encoders" / "seeded_clip_l.safetensors"),
        "text_model.encoder.layers.3.mlp.fc1.bias",
    )
    clip = call("NinodesCLIPLoader", clip_name=lacking("text_encoders", weights, "text_projection.weight"))
    assert call("CLIPTextEncode", clip=clip, text="a cliff")[0][0].isfinite().all()
    clip = call("NinodesCLIPLoader", clip_name=lacking("text_encoders", weights, name))
    with pytest.raises(NinodesError, match=f"lacks the weights {name}"):
        call("CLIPTextEncode", clip=clip, text="a cliff")


@pytest.mark.parametrize("hole", [(-1_500_000, None), (600_000, 1_900_000)], ids=["at the end", "within"])
def test_a_download_with_its_full_size_and_zeros_inside_is_refused(hole):
    data = bytearray((MODELS / "diffusion_models" / "seeded_flux.safetensors").read_bytes())
    data[slice(*hole)] = bytes(len(data[slice(*hole)]))
    (BASE / "models" / "diffusion_models" / "holed.safetensors").write_bytes(data)
    with pytest.raises(NinodesError, match="of zeros where weights should be.*unfinished download"):
        call("NinodesUNETLoader", unet_name="holed.safetensors")


def test_a_models_own_zeros_are_no_hole():
    weights = seeded.flux()
    weights["txt_in.weight"].zero_(), weights["txt_in.bias"].zero_(), weights["time_in.out_layer.weight"][77:].zero_()
    assert weights["txt_in.weight"].nbytes >= pack("rocm_ninodes.loading.holes").LEAST_HOLE
    call("KSampler", model=call("NinodesUNETLoader", unet_name=lacking("diffusion_models", weights)), **SAMPLING)


def test_a_capture_holds_no_text_that_a_pack_has_put_into_a_conditioning_or_a_latent(flux, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "1"), monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    positive = [[prompt()[0][0], {**prompt()[0][1], "text": "my secret", "area": ("percentage", 1.0, 1.0, 0.0, 0.0)}]]
    start = {**SAMPLING["latent_image"], "notes": ["my secret"]}
    call("NinodesKSampler", model=flux, **SAMPLING | {"positive": positive, "latent_image": start})
    parts = {"noise": call("RandomNoise"), "sampler": call("KSamplerSelect"), "sigmas": torch.tensor([1.0, 0])}
    guider = call("BasicGuider", model=flux, conditioning=positive)
    call("NinodesSamplerCustomAdvanced", guider=guider, latent_image=start, **parts)
    call("KSampler", model=call("NinodesTuneModel", model=flux), **SAMPLING | {"positive": positive})
    files = sorted(tmp_path.glob("*.pkl"))
    assert (len(files), [path.name for path in files if b"secret" in path.read_bytes()]) == (4, [])
    assert load_capture(files[0])["inputs"]["positive"][0][1]["area"][0] == "percentage"


@pytest.mark.parametrize("family", ["Flux.2", "WAN 2.1", "WAN 2.2", "LTX-2", "LTX-2.3", "HunyuanVideo 1.5"])
def test_the_plain_reference_of_a_replay_is_comfyuis_own_arithmetic(wan_vae, family):
    known = {"Flux.2": "seeded_flux2_vae.safetensors", "WAN 2.1": "seeded_wan_vae_tiny.safetensors"}
    vae = call("VAELoader", vae_name=known[family]) if family in known else newer_video_vae(family, wan_vae)
    clips, model = pack("nodes.vae.clips"), vae.first_stage_model
    x = latent(1, vae.latent_channels, *((3, 2, 3) if vae.latent_dim == 3 else (1, 2)))["samples"]
    for direction in ("decode", "encode"):
        expected = getattr(model, direction)(x)
        result = run_plainly(
            pack("nodes.host.vae_structure").recognise(vae, direction), model.state_dict(), clips.to_clip(x)
        )
        assert error_between(result, clips.to_clip(expected)) < 1e-4
        x = expected
