"""What runs when memory is short, or the VAE is left to stock. No fallback may do more harm than it must."""

import copy

import pytest
import torch
from comfy_host import (
    IS_OLDEST,
    NinodesError,
    Operations,
    call,
    error_between,
    latent,
    management,
    newer_video_vae,
    on_one_host,
    pack,
)

Policy = pack("rocm_ninodes.policy").Policy
MemoryLimit, plans = pack("rocm_ninodes.device.memory_limit").MemoryLimit, pack("rocm_ninodes.vae.plan")


def outcome():
    return pack("nodes.run.running").RECENT[-1]


def within(budget, monkeypatch, work):
    """The result, once it is known that all its tensors together stayed within the budget."""
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", repr(budget / 2**30))
    with MemoryLimit(1 << 60) as gauge:
        result = work()
    assert gauge.peak <= budget
    return result


def peak_of(work):
    with MemoryLimit(1 << 60) as gauge:
        return work(), gauge.peak


def left_to_stock(vae, monkeypatch):
    monkeypatch.setitem(vae.first_stage_model.decoder._forward_hooks, 99, lambda *arguments: None)
    monkeypatch.setitem(vae.first_stage_model.encoder._forward_hooks, 99, lambda *arguments: None)
    return vae


@on_one_host
@pytest.mark.no_cover
def test_the_engine_gets_leaner_then_blends_then_refuses_and_always_fits(monkeypatch):
    vae, samples = call("VAELoader", vae_name="seeded_wan_vae_tiny.safetensors"), latent(1, 16, 2, 7, 20)

    def decode():
        return call("NinodesVAEDecode", samples=samples, vae=vae)

    expected, exact, used = decode(), pack("nodes.vae.exact"), []
    monkeypatch.setattr(
        exact, "run_plan", lambda plan, *a, run=exact.run_plan, **k: used.append(plan) or run(plan, *a, **k)
    )
    decode()
    fastest = used[0]
    lean = plans._cost(fastest.job, list(plans.tilings(fastest.job.device_kind, Policy("generic", 0, 0, True), 0))[-1])
    for budget, step in (
        (fastest.scratch_bytes - 1, "exact"),
        (lean.scratch_bytes, "lean"),
        (lean.scratch_bytes - 9, "blended"),
    ):
        error = (within(budget + expected.nbytes + 4, monkeypatch, decode) - expected).abs()
        assert "slowly" in outcome().summary or step != "lean"
        assert (outcome().route == "blended") == bool(outcome().warnings) == (step == "blended")
        assert 1e-4 < error.mean() < 0.1 if step == "blended" else error.max() < 1e-4
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", repr(1.1 * expected.nbytes / 2**30))
    with pytest.raises(NinodesError, match="does not fit the memory budget: .* MB"):
        decode()


@on_one_host
def test_an_encode_blends_too(vae, monkeypatch):
    pixels, tuned = latent(2, 72, 200, 3)["samples"].sigmoid(), call("NinodesTuneVAE", vae=vae)
    expected = tuned.encode(pixels)
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "0.018")
    assert 1e-4 < (tuned.encode(pixels) - expected).abs().mean() < 0.3 * expected.abs().mean()
    assert outcome().route == "blended"


@on_one_host
def test_running_out_of_memory_gives_a_leaner_exact_plan(vae, said, monkeypatch):
    exact, sizes = pack("nodes.vae.exact"), []

    def tight(plan, *arguments, run=exact.run_plan, **options):
        sizes.append(plan.scratch_bytes)
        if len(sizes) == 1:
            raise torch.cuda.OutOfMemoryError("HIP out of memory")
        return run(plan, *arguments, **options)

    monkeypatch.setattr(exact, "run_plan", tight)
    samples = latent(1, 16, 2, 2)
    assert (
        error_between(call("NinodesVAEDecode", samples=samples, vae=vae), call("VAEDecode", samples=samples, vae=vae))
        < 1e-4
    )
    assert sizes[1] <= sizes[0] / 2
    assert "ran out of memory" in said()


@on_one_host
def test_stock_decodes_whole_whenever_that_really_fits(wan_vae, monkeypatch):
    vae, samples = left_to_stock(newer_video_vae("LTX-2.3", wan_vae), monkeypatch), latent(1, 128, 12, 2, 6)
    expected, peak = peak_of(lambda: call("VAEDecode", samples=samples, vae=vae))
    assert vae.memory_used_decode(samples["samples"].shape, vae.vae_dtype) > 2 * peak

    def decode():
        return call("NinodesVAEDecode", samples=samples, vae=vae)

    assert error_between(within(int(1.05 * peak), monkeypatch, decode), expected) == 0
    assert (outcome().route, outcome().warnings) == ("stock", [])
    if not IS_OLDEST:  # there, tiles of so small a clip need as much as the whole, and are refused
        monkeypatch.setattr(pack("nodes.vae.stock"), "_TILES", (100,))
        assert within(int(0.95 * peak), monkeypatch, decode).shape == expected.shape
        assert (outcome().route, "colours may shift" in outcome().warnings[0]) == ("blended", True)
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", repr(1.05 * expected.nbytes / 2**30))
    with pytest.raises(NinodesError, match="does not fit the memory budget.* MB"):
        decode()


def test_time_is_cut_only_after_every_tile_size_has_failed(wan_vae):
    attempts = [(each.size, each.frames) for each in pack("nodes.vae.stock")._smaller_tiles(700**2, 81, wan_vae)]
    assert attempts == [
        *((edge, 1 << 20) for edge in (512, 256, 128)),
        (256, 64),
        (128, 64),
        (256, 16),
        (128, 16),
    ]


def test_a_callers_tile_arguments_and_stocks_defaults_reach_stock_unchanged(wan_vae, monkeypatch):
    plain, told = left_to_stock(wan_vae, monkeypatch), []
    monkeypatch.setattr(pack("nodes.run.running"), "notify", told.append)
    tuned, pixels = call("NinodesTuneVAE", vae=plain), latent(1, 32, 200, 3)["samples"].sigmoid()
    inputs = {"pixels": pixels, "tile_size": 128, "overlap": 64}
    assert error_between(call("VAEEncodeTiled", vae=tuned, **inputs), call("VAEEncodeTiled", vae=plain, **inputs)) == 0
    samples = latent(1, 16, 2, 3, 9)["samples"]
    assert (
        error_between(tuned.decode_tiled(samples, 2, 6, overlap=1), plain.decode_tiled(samples, 2, 6, overlap=1)) == 0
    )
    assert ["blended" in each["text"] for each in told] == [True, True]


def test_the_user_is_told_when_comfyui_turns_to_tiles_by_itself(wan_vae, monkeypatch):
    model, sizes = left_to_stock(wan_vae, monkeypatch).first_stage_model, []

    def decode(z, real=model.decode):
        if not (sizes.append(1) or len(sizes) > 1):
            raise management.OOM_EXCEPTION("out of memory")
        return real(z)

    monkeypatch.setitem(vars(model), "decode", decode)
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 2, 2), vae=wan_vae)
    assert (outcome().route, "ComfyUI ran out of memory" in outcome().warnings[0]) == ("blended", True)


@on_one_host
def test_a_long_clip_is_cancelled_while_it_is_planned_or_refused_before_that(wan_vae, monkeypatch):
    steps = []

    def check():
        steps.append(1)
        if len(steps) == 20:
            raise management.InterruptProcessingException

    monkeypatch.setattr(management, "throw_exception_if_processing_interrupted", check)
    with pytest.raises(management.InterruptProcessingException), Operations() as seen:
        call("NinodesVAEDecode", samples=latent(1, 16, 301, 8, 8), vae=wan_vae)
    assert not seen.dtypes
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "0.1"), monkeypatch.setattr(plans, "_cost", None)
    with pytest.raises(NinodesError, match="result alone takes"):
        call("NinodesVAEDecode", samples=latent(1, 16, 1001, 8, 8), vae=wan_vae)


def test_audio_is_not_sized_as_a_picture(vae, monkeypatch):
    audio = copy.copy(left_to_stock(vae, monkeypatch))
    audio.output_channels, audio.upscale_ratio = 2, 800  # as MiniMax H3's audio VAE declares itself
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "0.001")
    samples = latent(1, 16, 2, 3)
    assert (
        error_between(call("NinodesVAEDecode", samples=samples, vae=audio), call("VAEDecode", samples=samples, vae=vae))
        == 0
    )


@pytest.mark.skipif(IS_OLDEST, reason="no VAE of its has tiles of its own")
def test_a_vaes_own_tiles_are_called_blended_unless_they_are_h3s(vae, monkeypatch):
    theirs = copy.copy(left_to_stock(vae, monkeypatch))
    theirs.handles_tiling = True  # as SeedVR2's
    monkeypatch.setitem(vars(vae.first_stage_model), "decode_tiled", lambda z, **_: vae.first_stage_model.decode(z))
    call("NinodesVAEDecodeTiled", samples=latent(1, 16, 2, 3), vae=theirs)
    assert outcome().route == "blended"
    call("NinodesVAEDecodeTiled", samples=latent(1, 24, 1, 2, 2), vae=pack("nodes.probe.seeded").h3_vae(2, 1))
    assert (outcome().route, "blended" in outcome().summary) == ("stock", False)


def test_stocks_code_keeps_comfyuis_dtype_on_a_vae_that_we_load_in_fp32(gfx1151, monkeypatch):
    monkeypatch.setattr(management, "vae_dtype", lambda *arguments: torch.bfloat16)
    vae = call("NinodesVAELoader", vae_name="seeded_wan_vae_tiny.safetensors")
    with Operations() as seen:
        left_to_stock(vae, monkeypatch).encode(torch.rand(1, 16, 16, 3))
    assert (vae.vae_dtype, seen.dtypes) == (torch.float32, {torch.bfloat16})


def test_small_pictures_go_to_stocks_code_in_our_precision(vae, monkeypatch):
    monkeypatch.delenv("ROCM_NINODES_SMALL_PICTURE")
    samples = latent(2, 16, 3, 3)
    assert (
        error_between(call("NinodesVAEDecode", samples=samples, vae=vae), call("VAEDecode", samples=samples, vae=vae))
        == 0
    )
    assert (outcome().route, outcome().precision, outcome().warnings) == ("stock", "fp32", [])
    assert "this small" in outcome().reason
    monkeypatch.setenv("ROCM_NINODES_SMALL_PICTURE", "24")
    call("NinodesVAEDecode", samples=samples, vae=vae)
    assert outcome().route == "ours"
    monkeypatch.setenv("ROCM_NINODES_SMALL_PICTURE", "big")
    with pytest.raises(NinodesError, match="SMALL_PICTURE is 'big'"):
        call("NinodesVAEDecode", samples=samples, vae=vae)
