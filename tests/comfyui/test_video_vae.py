import pytest
import torch
from comfy_host import NinodesError, Operations, call, error_between, latent, management, on_one_host, prompt, seeded


@on_one_host
@pytest.mark.parametrize(
    ("shape", "frames", "sizes"),
    [
        ((1, 16, 5, 8, 8), 17, {"temporal_size": 8}),
        ((1, 16, 1, 3, 4), 1, {}),
        ((1, 16, 2, 3, 4), 5, {}),
        ((1, 16, 7, 2, 9), 25, {"tile_size": 64}),
        ((2, 16, 13, 2, 2), 98, {"temporal_size": 16}),
        ((1, 16, 3, 2, 2), 9, {"temporal_size": 4, "temporal_overlap": 3}),
    ],
)
def test_wan_decodes_as_stock_untiled_at_any_tile_settings(wan_vae, said, shape, frames, sizes):
    expected = call("VAEDecode", samples=latent(*shape), vae=wan_vae)
    assert len(expected) == frames
    assert error_between(call("NinodesVAEDecodeTiled", samples=latent(*shape), vae=wan_vae, **sizes), expected) < 1e-4
    assert "exact WAN 2.1 decode" in said()


@pytest.mark.parametrize("frames", [1, 3, 14])
def test_wan_encodes_as_stock(wan_vae, said, frames):
    pixels, tuned = latent(frames, 50, 67, 3)["samples"].sigmoid(), call("NinodesTuneVAE", vae=wan_vae)
    assert error_between(tuned.encode(pixels), wan_vae.encode(pixels)) < 1e-4
    assert error_between(tuned.encode_tiled(pixels, 32, 32, 8, 4, 3), wan_vae.encode(pixels)) < 1e-4
    assert said().count("exact WAN 2.1 encode") == 2


def test_image_to_video_gains_through_a_tuned_vae(wan_vae, said):
    inputs = {
        "positive": prompt(),
        "negative": prompt(),
        "width": 32,
        "height": 32,
        "length": 5,
        "start_image": torch.rand(1, 32, 32, 3),
    }
    tuned = call("NinodesTuneVAE", vae=wan_vae)
    said()
    ours, stock = (
        call("WanImageToVideo", vae=vae, **inputs)[0][0][1]["concat_latent_image"] for vae in (tuned, wan_vae)
    )
    assert error_between(ours, stock) < 1e-4
    assert "exact WAN 2.1 encode" in said()


def test_an_image_latent_in_a_video_vae_is_explained(wan_vae):
    with pytest.raises(NinodesError, match="is an image latent.*video VAE"):
        call("NinodesVAEDecode", samples=latent(1, 16, 2, 2), vae=wan_vae)


@on_one_host
def test_cancel_stops_a_video(wan_vae, cancel_at_progress):
    with pytest.raises(management.InterruptProcessingException):
        call("NinodesVAEDecode", samples=latent(1, 16, 9, 4, 4), vae=wan_vae)
    assert len(cancel_at_progress) == 2


@pytest.fixture(scope="module", params=[16, 48, 128], ids=["tiny WAN 2.1", "tiny WAN 2.2", "tiny LTX"])
def other(request):
    import comfy.sd
    from comfy.taesd.taehv import TAEHV

    with torch.inference_mode():
        return comfy.sd.VAE(sd=seeded.draw("tiny", lambda: TAEHV(latent_channels=request.param)))


def test_other_video_vaes_give_stocks_result_under_the_policys_flags(other, said, gfx1151, tf32_on):
    samples = latent(2, other.latent_channels, 2, 2, 2)
    with Operations() as seen:
        ours = call("NinodesVAEDecode", samples=samples, vae=other)
    assert error_between(ours, call("VAEDecode", samples=samples, vae=other)) == 0
    assert (ours.ndim, seen.tf32) == (4, {"ieee"})
    assert "stock decode in fp32, because the engine has no decoder" in said()
    with pytest.raises(NinodesError, match="4 channels"):
        call("NinodesVAEDecode", samples=latent(1, 4, 2, 2, 2), vae=other)


@on_one_host
@pytest.mark.parametrize("other", [16], indirect=True)
def test_stocks_tile_inputs_matter_for_a_vae_that_is_left_to_stock(other):
    samples, base, results = (
        latent(1, 16, 5, 2, 10),
        {"tile_size": 64, "overlap": 0, "temporal_size": 16, "temporal_overlap": 4},
        [],
    )
    for change in ({}, {"tile_size": 96}, {"overlap": 64}, {"temporal_size": 64}, {"temporal_overlap": 8}):
        results.append(call("NinodesVAEDecodeTiled", samples=samples, vae=other, **base | change))
        assert error_between(results[-1], call("VAEDecodeTiled", samples=samples, vae=other, **base | change)) == 0
    assert all(error_between(each, results[0]) > 1e-3 for each in results[1:])


@pytest.mark.parametrize("other", [16], indirect=True)
def test_a_vae_left_to_stock_follows_precision(other, said):
    samples = latent(1, 16, 1, 2, 2)
    expected = call("VAEDecode", samples=samples, vae=other)
    with Operations() as seen:
        call("NinodesVAEDecode", samples=samples, vae=other, precision="bf16")
    assert seen.dtypes == {torch.bfloat16}
    assert error_between(call("VAEDecode", samples=samples, vae=other), expected) == 0

    assert error_between(call("NinodesVAEDecode", samples=samples, vae=other, precision="mixed"), expected) == 0
    assert "mixed needs our own engine" in said()
