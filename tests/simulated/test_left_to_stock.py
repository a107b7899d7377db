"""VAEs whose code stays stock's on the simulated gfx1151: MiniMax H3's, and any for which stock is the faster.

A time is the paper clock's, so a test of one guards counts.
"""

import pytest
import simulated_gpu
import torch
from comfy_host import NinodesError, call, error_between, latent, management, pack, seeded
from counted_decodes import check_counts, figures, warm_h3

pytestmark = pytest.mark.gpu
FUSED, SAMPLES = "fused attention", latent(1, 24, 7, 2, 5)


def last():
    return pack("nodes.run.running").RECENT[-1]


def small_h3(dtype=None):
    vae = seeded.h3_vae(2, 2, dtype)
    vae.first_stage_model.tile_size, vae.first_stage_model.tile_overlap_min = 32, 16
    return vae


@pytest.fixture
def h3(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force")
    return small_h3()


@pytest.mark.parametrize("shape", [(1, 24, 7, 2, 5), (2, 24, 1, 3, 4), (1, 24, 9, 2, 2)])
def test_h3_is_as_close_to_fp32_as_stock_by_every_way_in_and_nothing_is_left_changed(h3, shape, monkeypatch):
    import comfy.utils

    samples, shown = latent(*shape), []
    exact, stock = (call("VAEDecode", samples=samples, vae=vae) for vae in (small_h3(torch.float32), h3))
    before = [(type(each), dict(vars(each)).keys(), list(each.children())) for each in h3.first_stage_model.modules()]
    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", lambda bar, step: shown.append(step / bar.total))
    for node, vae in (
        ("NinodesVAEDecode", h3),
        ("NinodesVAEDecodeTiled", h3),
        ("VAEDecode", call("NinodesTuneVAE", vae=h3)),
    ):
        ours = call(node, samples=samples, vae=vae)
        assert 0 < (ours - exact).square().mean() < 1.2 * (stock - exact).square().mean()
        assert (last().precision, f"{FUSED} x" in last().line, last().warnings) == ("fp16", True, [])
    assert max(shown) >= 0.5
    assert before == [(type(each), vars(each).keys(), list(each.children())) for each in h3.first_stage_model.modules()]
    assert torch.equal(call("VAEDecode", samples=samples, vae=h3), stock)


def test_a_host_that_cuts_other_tiles_gets_its_own(h3, monkeypatch):
    monkeypatch.setattr(type(h3.first_stage_model), "tiled_decode", lambda self, z: self._decode_pixels(z.clone()))
    expected = call("VAEDecode", samples=SAMPLES, vae=h3)
    assert error_between(call("NinodesVAEDecode", samples=SAMPLES, vae=h3), expected) < 4e-3
    assert FUSED in last().choices


def test_an_overflow_in_h3_is_redone_in_fp32(h3):
    exact = small_h3(torch.float32)
    for vae in (h3, exact):
        vae.first_stage_model.decoder.x_embedder.weight.mul_(2**14)
    ours = call("NinodesVAEDecode", samples=SAMPLES, vae=h3)
    assert error_between(ours, call("VAEDecode", samples=SAMPLES, vae=exact)) < 1e-3
    assert (last().precision, "redone in fp32" in last().warnings[0]) == ("fp32", True)


def test_cancel_and_a_wrong_latent(h3):
    hook = h3.first_stage_model.decoder.x_embedder.register_forward_hook(
        lambda *given: management.interrupt_current_processing()
    )
    with pytest.raises(management.InterruptProcessingException):
        call("NinodesVAEDecode", samples=SAMPLES, vae=h3)
    hook.remove()
    with pytest.raises(NinodesError, match=r"expects 24 channels \(as in MiniMax H3\)"):
        call("NinodesVAEDecode", samples=latent(1, 16, 2, 2, 2), vae=h3)


def test_on_paper_h3_at_its_real_width_is_faster_in_the_same_memory_and_waits_often():
    stock, ours = (warm_h3(node, 2, (1, 24, 7, 30, 54)) for node in ("VAEDecode", "NinodesVAEDecode"))
    assert ours.seconds < stock.seconds  # docs/performance.md has the ratio, and `bench` judges it
    assert ours.peak_bytes <= 1.1 * stock.peak_bytes
    assert ours.waits.total() >= ours.seconds // 1
    check_counts("MiniMax H3, 2 layers", figures(ours))


@pytest.mark.parametrize("faster", [False, True])
@pytest.mark.no_cover
def test_in_stocks_dtype_the_faster_runs_and_on_auto_the_report_gives_the_cost(faster, monkeypatch, tmp_path):
    from comfy.ldm.modules.diffusionmodules.model import Decoder

    def fused_by_a_newer_host(*given, forward=Decoder.__call__, **options):
        started, result = simulated_gpu.state.clock, forward(*given, **options)
        simulated_gpu.state.clock = started + (simulated_gpu.state.clock - started) / (20 if faster else 0.1)
        return result

    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    monkeypatch.setattr(Decoder, "__call__", fused_by_a_newer_host)
    monkeypatch.setitem(pack("nodes.vae.against_stock").SAMPLE_EDGES, "picture", 16)
    vae = call("NinodesCheckpointLoaderSimple", ckpt_name="seeded_flux_narrow.safetensors")[2]
    samples = latent(1, 16, 2, 4)
    exact = call("NinodesVAEDecode", samples=samples, vae=vae)
    assert (last().route, last().precision) == ("ours", "fp32")
    assert ("x as long here" in str(last().advice)) == faster
    assert ("Set precision to bf16" in str(call("NinodesReport"))) == faster
    assert error_between(call("NinodesVAEDecode", samples=samples, vae=vae, precision="bf16"), exact) < 6e-2
    assert (last().route, "x as fast as our engine on this device" in last().line) == (
        "stock" if faster else "ours",
        faster,
    )
    assert torch.equal(call("NinodesVAEDecode", samples=samples, vae=vae), exact)
