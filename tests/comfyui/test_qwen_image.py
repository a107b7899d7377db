"""Qwen-Image 2.1's VAE against diffusers, and in a host.

No ComfyUI that runs here has it. Newer ones build it from WAN 2.2's classes, and so do these tests.
"""

import copy

import pytest
import qwen_image
import torch
from comfy_host import NinodesError, call, error_between, latent, on_one_host, pack, reference_kernels
from plain_vaes import run_engine

from rocm_ninodes.capture.replay import replay
from rocm_ninodes.vae.plain import run_plainly

pytestmark = on_one_host


@pytest.fixture(scope="module")
def reference():
    return qwen_image.reference(base_dim=8, decoder_base_dim=16)


@pytest.fixture
def qwen(reference, vae, monkeypatch):
    from comfy.ldm.wan import vae2_2

    model = vae2_2.WanVAE(8, 16, 64, [1, 2, 4, 8, 8], temperal_downsample=[False, True, True, True])
    for name, layer in list(model.named_modules()):
        if isinstance(layer, vae2_2.CausalConv3d):
            outputs, inputs, *kernel = reference[1][f"{name}.weight"].shape
            model.set_submodule(name, vae2_2.CausalConv3d(inputs, outputs, kernel, padding=(0, *[kernel[1] // 2] * 2)))
    model.load_state_dict(reference[1])

    def decode(self, z):
        return self.decoder(self.conv2(z[:, :, None]), [None] * 99, [0], first_chunk=True)[:, :, 0]

    def encode(self, x):
        return self.conv1(self.encoder(x[:, :, None], [None] * 99, [0]))[:, :64, 0]

    monkeypatch.setattr(vae2_2.WanVAE, "decode", decode), monkeypatch.setattr(vae2_2.WanVAE, "encode", encode)
    monkeypatch.setattr(pack("nodes.host.vae_structure"), "swapped_in_class", lambda *names: None)  # by those two
    monkeypatch.setattr(pack("nodes.vae.verification"), "_verdicts", {})
    made = copy.copy(vae)
    made.first_stage_model, made.latent_channels, made.upscale_ratio, made.downscale_ratio = model.eval(), 64, 16, 16
    made.output_channels, made.pad_channel_value = 4, 1.0
    made.patcher = type(made.patcher)(model, made.device, torch.device("cpu"))
    return made


@pytest.mark.parametrize(("direction", "shape"), [("decode", (2, 1, 3, 5, 64)), ("encode", (2, 1, 48, 80, 4))])
def test_the_engine_and_the_plain_reference_give_what_diffusers_gives(reference, direction, shape):
    (model, weights), clip, network = reference, latent(*shape)["samples"], f"Qwen-Image 2.1 {direction}"
    expected, most = (
        (qwen_image.decoded(model, clip), 1) if direction == "decode" else (qwen_image.encoded(model, clip), 99)
    )
    used = {name: weights[name] for name in pack("rocm_ninodes.vae.networks").NETWORKS[network].select(weights)}
    assert (expected.abs() < most).float().mean() > 0.9
    for result in (run_engine(network, used, clip).output, run_plainly(network, used, clip)):
        assert (result.clamp(-most, most) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(("precision", "bound"), [("auto", 1e-4), ("mixed", 2e-3), ("fp16", 1e-2), ("bf16", 6e-2)])
@pytest.mark.parametrize("tile", [0, 32])
def test_a_host_decodes_rgba_in_every_precision_and_at_any_tile(qwen, said, precision, bound, tile):
    samples = latent(2, 64, 3, 4)
    expected = call("VAEDecode", samples=samples, vae=qwen)
    with reference_kernels():
        ours = call("NinodesVAEDecode", samples=samples, vae=qwen, precision=precision, tile_size=tile)
    assert (ours.shape, error_between(ours, expected) < bound) == ((2, 48, 64, 4), True)
    assert "Qwen-Image 2.1 decode to 2 x 64x48" in said()


@pytest.mark.parametrize("channels", [3, 4])
def test_a_host_encodes_with_or_without_alpha_and_captures_replay(qwen, said, channels, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "1"), monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    pixels, tuned = latent(2, 50, 70, channels)["samples"].sigmoid(), call("NinodesTuneVAE", vae=qwen)
    encoded = tuned.encode(pixels)
    assert error_between(encoded, qwen.encode(pixels)) < 1e-4
    assert "exact Qwen-Image 2.1 encode" in said()
    tuned.decode(encoded)
    verdicts = [replay(path) for path in sorted(tmp_path.glob("*.pkl"))[1:]]
    assert [(each.mismatch, "in full" in each.checked) for each in verdicts] == [(None, True)] * 2


def test_where_the_hosts_own_module_disagrees_stock_runs_and_the_user_sees_why(qwen, said):
    qwen.first_stage_model.decoder.upsamples[1].avg_shortcut.__init__(128, 128, factor_t=1, factor_s=2)
    qwen.first_stage_model.decoder.upsamples[2].avg_shortcut.__init__(128, 64, factor_t=1, factor_s=2)
    samples = latent(1, 64, 3, 4)
    assert torch.equal(
        call("NinodesVAEDecode", samples=samples, vae=qwen), call("VAEDecode", samples=samples, vae=qwen)
    )
    assert "stock decode in fp32, because its result on a tiny input differs from the engine's" in said()


def test_a_latent_of_the_first_qwen_image_is_named(qwen):
    with pytest.raises(NinodesError, match=r"has 16 channels .* expects 64 channels \(as in Qwen-Image 2.1"):
        call("NinodesVAEDecode", samples=latent(1, 16, 1, 4, 4), vae=qwen)
