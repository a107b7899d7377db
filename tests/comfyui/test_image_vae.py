import copy
import math

import pytest
import torch
from comfy_host import NinodesError, Operations, call, error_between, latent, management, on_one_host, pack

EXACT = "exact KL decode"


def vae_from(weights, **options):
    import comfy.sd

    return comfy.sd.VAE(sd=weights, **options)


def both(vae, samples, node="NinodesVAEDecode", **inputs):
    return call(node, samples=samples, vae=vae, **inputs), call("VAEDecode", samples=samples, vae=vae)


@pytest.fixture(scope="module")
def weights(vae):
    return dict(vae.get_sd())


@pytest.mark.parametrize("shape", [(1, 16, 9, 7), (2, 16, 1, 3)])
def test_flux_decodes_as_stock(vae, said, shape):
    assert error_between(*both(vae, latent(*shape))) < 1e-4
    assert EXACT in said()


def test_sd15_and_flux2_decode_and_encode_as_stock(sd15, said):
    pixels = latent(2, 37, 50, 4)["samples"].sigmoid()
    for vae in (sd15[2], call("VAELoader", vae_name="seeded_flux2_vae.safetensors")):
        assert error_between(*both(vae, latent(1, vae.latent_channels, 3, 2))) < 1e-4
        assert error_between(call("NinodesTuneVAE", vae=vae).encode(pixels), vae.encode(pixels)) < 1e-4
        assert said().count("exact KL") == 2


@on_one_host
@pytest.mark.parametrize("overlap", [64, 4096])
def test_a_half_dark_latent_in_small_tiles_equals_the_untiled_decode(vae, said, overlap):
    samples = latent(1, 16, 4, 18)
    samples["samples"][..., :9] -= 3
    assert error_between(*both(vae, samples, "NinodesVAEDecodeTiled", tile_size=64, overlap=overlap)) < 1e-4
    assert "tile 64" in said()


@on_one_host
def test_the_tile_bounds_the_area_that_an_operation_touches(vae, monkeypatch):
    monkeypatch.setattr(pack("nodes.vae.exact"), "store_for", lambda hardware: None)  # every layer stays a convolution
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 1), vae=vae)
    largest = {}
    for tile in (32, 64):
        with Operations() as seen:
            call("NinodesVAEDecode", samples=latent(1, 16, 9, 9), vae=vae, tile_size=tile)
        largest[tile] = max(math.prod(shape[2:]) for shape in seen.convolved)
    assert largest[32] <= 32**2 < largest[64] <= 64**2


@pytest.mark.parametrize(
    ("profile", "precision", "dtype"),
    [("gfx1151", "auto", torch.float32), ("generic", "auto", torch.bfloat16), ("gfx1151", "fp16", torch.float16)],
)
def test_the_dtype_of_the_convolutions_and_the_flags(weights, monkeypatch, tf32_on, said, profile, precision, dtype):
    monkeypatch.setenv("ROCM_NINODES_PROFILE", profile)
    vae = vae_from(weights, dtype=torch.bfloat16)
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 1), vae=vae)
    with Operations() as seen:
        image = call("NinodesVAEDecode", samples=latent(1, 16, 2, 2), vae=vae, precision=precision)
    assert (seen.dtypes, seen.tf32, image.dtype) == ({dtype}, {"ieee"}, torch.float32)
    assert {each.dtype for each in vae.first_stage_model.parameters()} == {torch.bfloat16}
    text = said()
    assert (text.count("KL decode"), "exact" in text) == (2, False)
    assert ("from weights that were loaded in bf16" in text) == (profile == "gfx1151")


@on_one_host
def test_an_fp16_overflow_is_redone_in_fp32(weights, said):
    vae = vae_from({**weights, "decoder.conv_in.weight": weights["decoder.conv_in.weight"] * 1e5})
    assert error_between(*both(vae, latent(1, 16, 2, 2), precision="fp16")) < 1e-4
    assert "NaN or infinity in fp16, so it is redone in fp32" in said()


def test_damaged_weights_are_an_error_and_not_a_black_picture(weights):
    vae = vae_from({**weights, "decoder.conv_out.bias": torch.full((3,), torch.nan)})
    with pytest.raises(NinodesError, match="VAE file may be damaged"):
        call("NinodesVAEDecode", samples=latent(1, 16, 2, 2), vae=vae)


def test_patched_weights_are_used(vae, said):
    patched = copy.copy(vae)
    patched.patcher = vae.patcher.clone()
    patched.patcher.add_patches({"decoder.conv_out.bias": (torch.full((3,), 0.2),)})
    patched.patcher.add_weight_wrapper("decoder.conv_in.weight", lambda weight: -weight)
    ours, stock = both(patched, latent(1, 16, 2, 2))
    assert (
        error_between(ours, stock)
        < 1e-4
        < 0.05
        < error_between(ours, call("VAEDecode", samples=latent(1, 16, 2, 2), vae=vae))
    )
    assert EXACT in said()


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda vae, d, patch: patch.setattr(d.conv_in, "padding_mode", "circular"), "circular padding"),
        (lambda vae, d, patch: patch.setitem(d.conv_in._forward_hooks, 99, lambda m, x, y: -y), "has a hook"),
        (lambda vae, d, patch: patch.setattr(d.mid.attn_1, "forward", lambda x, **_: x), "forward has been replaced"),
        (lambda vae, d, patch: patch.setitem(d._modules, "norm_out", torch.nn.Tanh()), "is a Tanh"),
        (lambda vae, d, patch: patch.setattr(d.norm_out, "eps", 1e-3), "epsilon"),
        (lambda vae, d, patch: patch.setattr(d, "tanh_out", True), "tiny input differs"),
        (lambda vae, d, patch: patch.setattr(type(d.mid.attn_1), "forward", lambda s, x, **_: x), "AttnBlock.forward"),
        (lambda vae, d, patch: patch.setitem(d._parameters, "gain", torch.nn.Parameter(torch.ones(1))), "does not use"),
        (lambda vae, d, patch: patch.setitem(vars(vae), "decode", lambda x: x.movedim(1, 3)), "another pack"),
    ],
)
def test_an_altered_vae_goes_to_stock_with_the_reason(vae, said, alter, reason):
    with pytest.MonkeyPatch.context() as patch:
        alter(vae, vae.first_stage_model.decoder, patch)
        assert error_between(*both(vae, latent(1, 16, 2, 2))) == 0
    assert reason in said()
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 1), vae=vae)
    assert EXACT in said()


def test_an_output_that_cannot_fit_is_refused_before_any_work(vae, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "0.01")
    with pytest.raises(NinodesError, match="result alone takes 12.0 MB"), Operations() as seen:
        call("NinodesVAEDecode", samples=latent(1, 16, 128, 128), vae=vae)
    assert not seen.dtypes


def test_bad_inputs_are_explained(vae):
    poisoned = latent(3, 16, 2, 2)
    poisoned["samples"][1, 0, 0, 0] = torch.nan
    for samples, given, words in (
        (poisoned, vae, "Batch item 1 .* sampler"),
        (latent(1, 4, 2, 2), vae, "4 channels .*SD1.5.* 16 channels .*Flux"),
        (latent(0, 16, 2, 2), vae, "is empty"),
        (latent(1, 16, 2, 2), None, "Load VAE"),
        (latent(1, 16, 2, 2), vae_from({}), "Load VAE"),
    ):
        for node in ("NinodesVAEDecode", "NinodesVAEDecodeTiled"):
            with pytest.raises(NinodesError, match=words):
                call(node, samples=samples, vae=given)
    with pytest.raises(NinodesError, match="8 or more"):
        call("NinodesTuneVAE", vae=vae).encode(torch.rand(1, 4, 4, 3))


def test_a_video_latent_in_an_image_vae_gives_stocks_frame_and_a_warning(vae, said):
    assert error_between(*both(vae, latent(1, 16, 5, 2, 2))) < 1e-4
    assert "has 5 frames" in said()


@on_one_host
def test_cancel_stops_at_the_next_block_and_is_not_retried(vae, cancel_at_progress, tf32_on, said):
    with pytest.raises(management.InterruptProcessingException):
        call("NinodesVAEDecode", samples=latent(1, 16, 6, 6), vae=vae, precision="bf16")
    assert len(cancel_at_progress) == 2
    assert not said()


def test_a_tuned_vae_speeds_up_stock_nodes_and_leaves_the_original_alone(vae, said):
    before, samples = dict(vars(vae)), latent(1, 16, 3, 10)
    tuned = call("NinodesTuneVAE", vae=call("NinodesTuneVAE", vae=vae, tile_size=96))
    pixels = call("VAEDecode", samples=samples, vae=vae)
    encoded = call("VAEEncode", pixels=pixels, vae=vae)
    said()
    for node, inputs, expected, line in (
        ("VAEDecode", {"samples": samples}, pixels, "KL decode to 1 x 80x24 in fp32, tile 96"),
        ("VAEDecodeTiled", {"samples": samples, "tile_size": 64}, pixels, "KL decode to 1 x 80x24 in fp32, tile 64"),
        ("VAEEncode", {"pixels": pixels}, encoded, "KL encode to 1 x 10x3 in fp32, tile 96"),
        ("VAEEncodeTiled", {"pixels": pixels, "tile_size": 64}, encoded, "KL encode to 1 x 10x3 in fp32, tile 64"),
    ):
        assert error_between(call(node, vae=tuned, **inputs), expected) < 1e-4
        assert f"exact {line}" in said()
    assert vars(vae) == before
    call("NinodesTuneVAE", vae=vae, precision="bf16").decode(latent(1, 16, 1, 1)["samples"])
    assert "in bf16" in said()


def test_a_vae_of_another_pack_is_handed_on(vae, said):
    theirs = copy.copy(vae)
    theirs.encode = lambda pixels: pixels
    assert call("NinodesTuneVAE", vae=theirs) is theirs
    assert "another pack" in said()


@on_one_host
def test_mixed_works_on_a_cpu_within_its_bound_and_says_that_it_is_not_faster(vae, wan_vae, said):
    for each, samples in ((vae, latent(1, 16, 8, 8)), (wan_vae, latent(1, 16, 2, 6, 6))):
        assert 1e-4 < error_between(*both(each, samples, precision="mixed")) < 1.5e-3
        text = said()
        assert "precision mixed is not faster than fp32 here" in text
        assert "in mixed" in text
        assert ": exact" not in text


def test_a_loaders_mixed_reaches_the_vae_alone(flux, said):
    model, _, vae = call("NinodesCheckpointLoaderSimple", ckpt_name="seeded_flux.safetensors", precision="mixed")
    assert (model.model_dtype(), vae.vae_dtype) == (flux.model_dtype(), torch.float32)
    for each in (vae, call("NinodesVAELoader", vae_name="seeded_flux_vae.safetensors", precision="mixed")):
        call("VAEDecode", samples=latent(1, 16, 1, 1), vae=each)
        assert "decode to 1 x 8x8 in mixed" in said()
    with pytest.raises(NinodesError, match="Choose one of auto, fp32, bf16, fp16\\."):
        call("NinodesTuneModel", model=model, precision="mixed")
