"""ROCm Upscale Image (using Model), beside stock's node. The weights are seeded."""

import importlib
from contextlib import nullcontext
from functools import partial

import pytest
import spandrel
import torch
from comfy_host import (
    BASE,
    NinodesError,
    call,
    error_between,
    latent,
    management,
    on_one_host,
    pack,
    reference_kernels,
    seeded,
)
from forcing import prefer
from safetensors.torch import save_file
from switch_server import SAVER, SWITCH, pixels, run

from rocm_ninodes.accuracy import EXACT, MIXED_BOUND
from rocm_ninodes.workflows.building import node

NAME, SHALLOW = "NinodesImageUpscaleWithModel", "seeded_esrgan_shallow.safetensors"
FILE = BASE / "models" / "upscale_models" / "drawn.safetensors"
tiles, OURS = pack("nodes.upscaling.tiles"), pack("rocm_ninodes.operations.convolution.routing").OURS


@pytest.fixture(autouse=True)
def _ours_wins_on_small_layers(monkeypatch):
    monkeypatch.setattr(pack("rocm_ninodes.operations.convolution.calls"), "LEAST_PIXELS", 16)
    prefer(monkeypatch, pack("rocm_ninodes.tuning.tuner"), OURS, "winograd")


@pytest.fixture(scope="module")
def esrgan(seeded_models):
    with torch.inference_mode():
        return call("UpscaleModelLoader", model_name=SHALLOW)


def loaded(network):
    """Through stock's loader."""
    save_file({name: weight.clone() for name, weight in network.state_dict().items()}, FILE)
    return call("UpscaleModelLoader", model_name=FILE.name)


def picture(*shape):
    return latent(*shape)["samples"].sigmoid()


def last():
    return pack("nodes.run.running").RECENT[-1]


def both(model, image, **options):
    return (
        call(name, upscale_model=model, image=image.clone(), **more) for name, more in ((NAME, options), (NAME[7:], {}))
    )


SWIN = dict(img_size=16, window_size=8, embed_dim=48, depths=[1], num_heads=[2], upscale=4)
UNET = dict(width=32, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1])
COLOURS = dict(num_in_ch=3, num_out_ch=3)
SMALLER = {
    "Swin2SR": SWIN | {"upsampler": "pixelshuffle"},
    "SwinIR": SWIN | {"upsampler": "nearest+conv"},
    "KBNet": UNET,
    "NAFNet": UNET,
    "MMRealSR": COLOURS | {"num_block": 1},
    "SPAN": COLOURS,
    "SAFMN": {"dim": 36},
    "SAFMNBCIE": {"dim": 36},
    "DRUNet": {"in_nc": 4, "out_nc": 3, "nc": [32] * 4},
    "FBCNN": {"nc": [32, 32, 32, 512], "nb": 4},
    "HAT": SWIN | {"upsampler": "pixelshuffle", "squeeze_factor": 24},
    "ESRGAN": {"num_blocks": 1, "plus": True},
    "RCAN": {"n_resgroups": 1, "n_resblocks": 1},
    "MoESR": {"n_blocks": 1, "n_block": 1},
    "DRCT": {"depths": (6,), "num_heads": (6,), "upsampler": "pixelshuffle", "upscale": 2},
}
CLASSES = {"KBNet": "KBNet_s", "RealCUGAN": "UpCunet2x"}
NOT_DRAWN = {"LaMa", "AuraSR", "GFPGAN", "RestoreFormer", "IPT", "Uformer"}
"""Stock's loader fails on the first two. The others come in one large size only."""


@on_one_host
@pytest.mark.parametrize(
    "name", sorted({type(x.architecture).__name__[:-4] for x in spandrel.MAIN_REGISTRY} - NOT_DRAWN)
)
def test_each_of_spandrels_architectures_gives_stocks_picture(name):
    module = importlib.import_module(f"spandrel.architectures.{name}")
    model = loaded(getattr(module, CLASSES.get(name, name))(**SMALLER.get(name, {})))
    ours, stock = both(model, picture(1, 20, 26, model.input_channels))
    assert error_between(ours, stock) < EXACT < stock.std()
    layers = (x for x in model.model.modules() if isinstance(x, torch.nn.Conv2d) and x.in_channels > 16)
    assert (OURS in last().choices) == any((x.kernel_size, x.stride, x.groups) == ((3, 3), (1, 1), 1) for x in layers)


def test_a_batch_in_stocks_tiles_is_stocks_and_leaves_the_model_alone(esrgan):
    call("NinodesReport")
    ours, stock = both(esrgan, picture(2, 2, 540, 3))
    assert error_between(ours, stock) < EXACT < stock.std()
    assert (last().choices[OURS], last().size) == (2 * 2 * 20, [2, 1, 2160, 8])
    assert "The picture is exact." in call("NinodesReport")
    assert not any(layer._forward_pre_hooks for layer in esrgan.model.modules())


def test_a_model_that_writes_into_its_input_leaves_the_users_picture_alone():
    model, image = loaded(spandrel.architectures.RCAN.RCAN(**SMALLER["RCAN"])), picture(1, 4, 4, 3)
    call(NAME, upscale_model=model, image=image)
    assert torch.equal(image, picture(1, 4, 4, 3))


def test_transparency_is_enlarged_too(esrgan):
    image = picture(1, 8, 8, 4)
    ours = call(NAME, upscale_model=esrgan, image=image)
    assert error_between(ours[..., :3], call(NAME[7:], upscale_model=esrgan, image=image[..., :3])) < EXACT
    assert (
        error_between(
            ours[..., 3], torch.nn.functional.interpolate(image[None, ..., 3], scale_factor=4, mode="bilinear")[0]
        )
        < 1e-6
    )


@pytest.mark.parametrize("kernels", [False, True])
def test_mixed_is_within_its_bound_and_says_that_it_is_not_exact(esrgan, kernels):
    with reference_kernels() if kernels else nullcontext():
        ours, stock = both(esrgan, picture(1, 12, 12, 3), precision="mixed")
    assert 1e-5 < error_between(ours, stock) < MIXED_BOUND
    assert (last().precision, last().fidelity.name, "fused-paired" in last().choices) == (
        "mixed",
        "NEARLY_EXACT",
        kernels,
    )


def test_a_nan_in_mixed_is_redone_in_fp32_and_one_in_fp32_is_explained(esrgan):
    image, spoiled = picture(1, 8, 8, 3), [torch.nan]

    def spoil(layer, given, result):
        return result * spoiled.pop() if spoiled else result

    with esrgan.model.register_forward_hook(spoil):
        ours, stock = both(esrgan, image, precision="mixed")
        assert error_between(ours, stock) < EXACT
        assert "redone in fp32" in last().warnings[0]
        spoiled.append(torch.nan)
        with pytest.raises(NinodesError, match="NaN or infinity in fp32"):
            call(NAME, upscale_model=esrgan, image=image)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"image": torch.full((2, 4, 4, 3), torch.nan)}, "Batch item 0 of the picture holds NaN"),
        ({"image": torch.zeros(0, 4, 4, 3)}, "is empty"),
        ({"image": torch.zeros(1, 4, 4, 1)}, "pictures of 3 channels, and this one has 1"),
        ({"image": torch.zeros(1, 1, 1, 3).expand(8, 512, 512, 3)}, "The result alone takes 384.0 MB"),
        ({"precision": "bf16"}, "Choose one of auto, mixed"),
    ],
)
def test_bad_input_gets_a_sentence(esrgan, changes, words, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "0.25")
    with pytest.raises(NinodesError, match=words):
        call(NAME, **{"upscale_model": esrgan, "image": picture(1, 4, 4, 3)} | changes)


def test_another_packs_kind_of_model_gives_stocks_picture(esrgan):
    class Theirs:
        model, scale, patcher, to = esrgan.model, esrgan.scale, getattr(esrgan, "patcher", None), esrgan.to

        def __call__(self, tile):
            return 1 - esrgan(tile)

    ours, stock = both(Theirs(), picture(1, 4, 4, 3))
    assert (torch.equal(ours, stock), last().route) == (True, "stock")


@pytest.mark.parametrize("channels", [3, 4])
def test_a_model_that_makes_four_channels_gets_a_sentence(esrgan, monkeypatch, channels):
    for name in ("input_channels", "output_channels"):
        monkeypatch.setattr(esrgan, name, 4)
    with pytest.raises(NinodesError, match="makes pictures of 4 channels"):
        call(NAME, upscale_model=esrgan, image=picture(1, 4, 4, channels))


def test_out_of_memory_halves_the_tiles_as_stock_does_and_says_so(esrgan):
    def allocate(layer, given, most):
        if given[0].shape[3] > most:
            raise torch.cuda.OutOfMemoryError("HIP out of memory")

    with esrgan.model.register_forward_pre_hook(partial(allocate, most=256)):
        ours, stock = both(esrgan, picture(1, 2, 300, 3))
    assert (error_between(ours, stock) < EXACT, last().route) == (True, "blended")
    with esrgan.model.register_forward_pre_hook(partial(allocate, most=0)), pytest.raises(NinodesError, match="small"):
        call(NAME, upscale_model=esrgan, image=picture(1, 2, 300, 3))


def test_cancel_ends_a_tile_half_way(esrgan, cancel_at_progress):
    with pytest.raises(management.InterruptProcessingException):
        call(NAME, upscale_model=esrgan, image=picture(1, 8, 8, 3))
    assert 0 < cancel_at_progress[-1] < 50
    assert not any(layer._forward_pre_hooks for layer in esrgan.model.modules())


def test_a_compiled_model_is_left_as_it_is(esrgan, monkeypatch):
    monkeypatch.setattr(esrgan.model, "forward", torch.compile(esrgan.model.forward, backend=lambda graph, _: graph))
    ours, stock = both(esrgan, picture(1, 4, 4, 3))
    assert (torch.equal(ours, stock), [unused.cause for unused in last().aside]) == (True, ["the model is compiled"])


def test_a_tuned_model_gains_in_any_node_and_stocks_stays_plain(esrgan):
    tuned, image = pack("nodes.upscaling.stand_ins").tune_upscaler(esrgan), picture(1, 8, 8, 3)
    assert isinstance(tuned, spandrel.ImageModelDescriptor)
    expected = call(NAME[7:], upscale_model=esrgan, image=image)
    for name, part in ((NAME[7:], ".tile"), (NAME, "")):
        assert error_between(call(name, upscale_model=tuned, image=image), expected) < EXACT
        assert (last().node, last().choices[OURS]) == (NAME + part, 20)


def test_a_latent_upscaler_gives_stocks_latent_in_stocks_layout(gfx1151):
    from comfy.ldm.hunyuan_video.upsampler import SRModel3DV2

    network, samples = SRModel3DV2(32, 32, 32, 1), latent(1, 32, 3, 5, 6)
    network.load_state_dict(seeded.draw("upsampler", lambda: network))

    def stock(samples):
        return ({"samples": network(samples["samples"])},)

    (ours,) = pack("nodes.upscaling.stand_ins").upscale_latent("a node", stock, {"samples": samples})
    assert error_between(ours, stock(samples)[0]) < EXACT
    assert (last().choices[OURS], ours["samples"].is_contiguous()) == (5, True)


def test_a_vae_that_is_left_to_stock_gets_the_convolutions_too(wan_vae, gfx1151, monkeypatch):
    samples = latent(1, 16, 2, 3, 3)
    expected = call("VAEDecode", samples=samples, vae=wan_vae)
    monkeypatch.setitem(wan_vae.first_stage_model.decoder._forward_hooks, 99, lambda *arguments: None)
    assert error_between(call("NinodesVAEDecode", samples=samples, vae=wan_vae), expected) < EXACT
    assert (last().route, last().choices[OURS] > 20) == ("stock", True)


def test_the_switch_reaches_stocks_node_and_another_packs_and_compare_times_it(server):
    workflow = {
        "1": node("UpscaleModelLoader", model_name=SHALLOW),
        "2": node("EmptyImage", width=16, height=12, batch_size=1, color=0x4080C0),
        "3": node("ImageUpscaleWithModel", upscale_model=["1", 0], image=["2", 0]),
        "6": node("TheirUpscaler", upscale_model=["1", 0], image=["2", 0]),
        "7": node("PreviewImage", images=["3", 0]),
    } | SAVER
    ours = run(server, workflow)
    assert [f"{NAME}{part}: exact ESRGAN x4" in ours["log"] for part in ("", ".tile")] == [True, True]
    assert (ours["notice"].startswith("The picture is exact."), "Upscaled 1 picture to 64x48" in ours["text"]) == (
        True,
        True,
    )
    server.call(SWITCH, {"on": False})
    stock = run(server, workflow)
    assert (abs(pixels(ours) - pixels(stock)).max() < EXACT, "Ninodes" in stock["log"]) == (True, False)
    plan = server.call("/rocm-ninodes/compare", {"prompt": workflow, "timed": 1})
    for entry in plan["runs"]:
        server.run(entry["prompt"])
    result = server.call(f"/rocm-ninodes/compare/{plan['id']}")
    assert (
        "Upscale Image (using Model)" in [row[0] for row in result["rows"]],
        "same picture" in result["verdict"],
    ) == (True, True)
