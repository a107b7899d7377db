import dataclasses

import pytest
import torch
from comfy_host import IS_OLDEST, call, error_between, latent, management, newer_video_vae, on_one_host, pack, seeded

from rocm_ninodes.capture.replay import replay

FAMILIES = ["LTX-2", "LTX-2.3", "HunyuanVideo 1.5", "WAN 2.2"]
plans = pack("rocm_ninodes.vae.plan")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, wan_vae):
    with torch.inference_mode():
        return request.param, newer_video_vae(request.param, wan_vae)


@on_one_host
@pytest.mark.parametrize(
    ("batch", "frames", "together", "tile", "weights"),
    [
        (1, 1, 4, 0, 1 << 23),
        (2, 2, 4, 0, 1 << 23),
        (1, 3, 1, 32, 1 << 12),
        (1, 7, 2, 64, 1 << 23),
        (1, 11, 4, 0, 1 << 23),
    ],
)
def test_decodes_as_stock_untiled_at_any_tile_chunk_batch_and_length(
    family, said, monkeypatch, batch, frames, together, tile, weights
):
    def chunked(job, policy, size, make=plans.make_plan):
        plan = make(job, policy, size)
        return dataclasses.replace(
            plan, tiling=dataclasses.replace(plan.tiling, frames=together, weight_values=weights)
        )

    monkeypatch.setattr(pack("nodes.vae.exact"), "make_plan", chunked)
    name, vae = family
    samples = latent(batch, vae.latent_channels, frames, 2, 3)
    expected = call("VAEDecode", samples=samples, vae=vae)
    assert error_between(call("NinodesVAEDecode", samples=samples, vae=vae, tile_size=tile), expected) < 1e-4
    assert f"exact {name} decode" in said()
    assert ((expected > 0) & (expected < 1)).float().mean() > 0.9


@pytest.mark.parametrize("frames", [1, 4, 19])
def test_encodes_as_stock(family, said, frames):
    name, vae = family
    pixels = latent(frames, 70, 100, 3)["samples"].sigmoid()
    # The oldest ComfyUI refuses the frames that later ones drop.
    expected = vae.encode(pixels[: 1 + (frames - 1) // 8 * 8] if IS_OLDEST and "LTX" in name else pixels)
    assert error_between(call("NinodesTuneVAE", vae=vae).encode(pixels), expected) < 1e-4
    assert f"exact {name.removesuffix('.3')} encode to" in said()


@on_one_host
def test_other_precisions_captures_and_cancel(family, tmp_path, monkeypatch, request):
    _, vae = family
    samples = latent(1, vae.latent_channels, 2, 2, 2)
    expected = call("VAEDecode", samples=samples, vae=vae)
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "1"), monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    for precision, bound in (("auto", 1e-4), ("mixed", 1.5e-3), ("bf16", 0.1)):
        assert error_between(call("NinodesVAEDecode", samples=samples, vae=vae, precision=precision), expected) < bound
    verdicts = [replay(path) for path in sorted(tmp_path.glob("*.pkl"))]
    assert [(each.mismatch, "in full" in each.checked) for each in verdicts] == [(None, True)] * 3
    reports = request.getfixturevalue("cancel_at_progress")
    with pytest.raises(management.InterruptProcessingException):
        call("NinodesVAEDecode", samples=samples, vae=vae)
    assert len(reports) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"timestep_conditioning": True}, "which the engine does not compute"),
        ({"spatial_padding_mode": "zeros"}, "has zeros padding"),
        ({"causal_decoder": True}, "tiny input differs"),
    ],
    ids=str,
)
def test_an_ltx_that_cannot_be_exact_stays_with_stock(said, change, words):
    import json

    import comfy.sd
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    config = seeded.ltx_config("2", 8) | change
    weights = seeded.draw("other", lambda: VideoVAE(config=config))
    vae = comfy.sd.VAE(weights, metadata={"config": json.dumps({"vae": config})})
    results = []
    for node in ("NinodesVAEDecode", "VAEDecode"):
        torch.manual_seed(0)
        results.append(call(node, samples=latent(1, 128, 2, 2, 2), vae=vae))
    assert error_between(*results) == 0
    assert words in said()


def planned(network, build, shape, kind="cuda"):
    with torch.device("meta"):
        weights = plans.weight_shapes(build().state_dict())
    job = plans.Job(network, weights, shape, torch.float32, torch.float32, kind)
    return plans.best_plan(job, pack("rocm_ninodes.policy").Policy("gfx1151", 0, 0, True))


@on_one_host
def test_planned_memory_at_real_width():
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    def ltx(frames):
        return planned(
            "LTX-2.3 decode", lambda: VideoVAE(config=seeded.ltx_config("2.3", 128)), (1, frames, 34, 60, 128)
        )

    hunyuan = planned("HunyuanVideo 1.5 decode", seeded.hunyuan_model, (1, 31, 45, 80, 32))
    sizes = [(each.scratch_bytes + each.output_bytes) / 2**30 for each in (ltx(31), hunyuan)]
    assert max(sizes) <= 24
    assert ltx(62).scratch_bytes <= 1.15 * ltx(7).scratch_bytes
