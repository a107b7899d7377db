"""Upscaling on the device. The times are the paper clock's, so these tests guard counts."""

import counted_convolutions
import pytest
from comfy_host import call, error_between, latent, pack

from rocm_ninodes.accuracy import EXACT, MIXED_BOUND

pytestmark = pytest.mark.gpu

SHALLOW = "seeded_esrgan_shallow.safetensors"


@pytest.mark.parametrize(("precision", "bound"), [("auto", EXACT), ("mixed", MIXED_BOUND)])
def test_the_kernels_give_stocks_picture(precision, bound, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")
    monkeypatch.setattr(pack("rocm_ninodes.operations.convolution.calls"), "LEAST_PIXELS", 16)
    inputs = {
        "upscale_model": call("UpscaleModelLoader", model_name=SHALLOW),
        "image": latent(1, 9, 12, 3)["samples"].sigmoid(),
    }
    ours = call("NinodesImageUpscaleWithModel", **inputs, precision=precision)
    assert error_between(ours, call("ImageUpscaleWithModel", **inputs)) < bound
    assert (
        pack("nodes.run.running").RECENT[-1].choices["fused-winograd" if precision == "auto" else "fused-paired"] >= 19
    )


@pytest.mark.no_cover
def test_on_paper_a_tile_meets_its_targets_and_a_clip_takes_one_frames_memory():
    """With one of ESRGAN's 23 blocks. `python -m benchmarks.convolutions` counts them all."""
    stock, auto, mixed = (counted_convolutions.esrgan(precision, SHALLOW, 512) for precision in (None, "auto", "mixed"))
    assert (auto.seconds <= 0.4 * stock.seconds, mixed.seconds <= 0.3 * stock.seconds) == (True, True)
    assert max(auto.peak_bytes, mixed.peak_bytes) <= stock.peak_bytes / 2
    clip = counted_convolutions.esrgan("auto", SHALLOW, 512, frames=3)
    assert (clip.seconds / auto.seconds, clip.peak_bytes) == (pytest.approx(3, rel=0.05), auto.peak_bytes)
