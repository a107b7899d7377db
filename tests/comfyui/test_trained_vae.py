"""The standard of accuracy: a trained VAE, on a photograph and on the pictures that are hardest for it."""

import contextlib

import pytest
import torch
from comfy_host import call, error_between, on_one_host, pack, reference_kernels
from trained_vae import fetched

from rocm_ninodes.accuracy import EXACT, MIXED_BOUND, RESULT, breach_by_fp64
from rocm_ninodes.capture.replay import replay
from tools import trained

pytestmark = on_one_host
PICTURES = trained.pictures(48)


def last():
    return pack("nodes.run.running").RECENT[-1]


@pytest.fixture(scope="module")
def vaes():
    fetched()
    with torch.inference_mode():
        stock, ours = (call(node, vae_name=trained.NAME) for node in ("VAELoader", "NinodesVAELoader"))
        return stock, ours, pack("nodes.probe.measuring").in_fp64(stock)


@pytest.mark.parametrize("name", PICTURES)
def test_auto_is_exact_and_mixed_keeps_its_bound_on_either_path(vaes, name):
    (stock, ours, precise), pixels = vaes, PICTURES[name]
    plain, truth = stock.encode(pixels), precise.encode(pixels)
    expected = call("VAEDecode", samples={"samples": truth}, vae=stock)
    assert (expected - pixels).mean((1, 2)).abs().max() < 0.1  # it is a trained VAE indeed
    for kernels in (False, True):
        for precision, bound in (("auto", "fp32"), ("mixed", "mixed"))[: 2 if kernels or name == "photograph" else 1]:
            with reference_kernels() if kernels else contextlib.nullcontext():
                latent = call("NinodesVAEEncode", pixels=pixels, vae=ours, precision=precision)["samples"]
                decoded = call("NinodesVAEDecode", samples={"samples": truth}, vae=ours, precision=precision)
            assert (last().route, any(each.startswith("fused") for each in last().choices)) == ("ours", kernels)
            assert breach_by_fp64(latent, plain, truth, RESULT[bound]) is None
            assert error_between(decoded, expected) < (EXACT if precision == "auto" else MIXED_BOUND / 1.5)


def test_behind_a_loader_that_rounds_it_is_not_called_exact_and_the_advice_makes_it_so(vaes, gfx1151, monkeypatch):
    samples = {"samples": vaes[0].encode(PICTURES["photograph"])}
    expected = call("VAEDecode", samples=samples, vae=vaes[0])
    monkeypatch.setattr("comfy.model_management.vae_dtype", lambda *arguments: torch.bfloat16)  # as on a GPU
    for loader, exact in (("VAELoader", False), ("NinodesVAELoader", True)):
        call("NinodesReport")
        error = error_between(
            call("NinodesVAEDecode", samples=samples, vae=call(loader, vae_name=trained.NAME)), expected
        )
        assert (error < EXACT, not last().fidelity, "exact" in last().line) == (exact,) * 3
        report = call("NinodesReport")
        assert ("picture is exact" in report, "use ROCm Load VAE" in report) == (exact, not exact)


@pytest.mark.parametrize("name", ["flat", "black"])
def test_the_capture_of_a_flat_pictures_encode_replays(vaes, name, monkeypatch, tmp_path):
    """Whether plain fp32 is beyond the bound here, so that fp64 decides, depends on the machine's threads."""
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "1"), monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    call("NinodesVAEEncode", pixels=PICTURES[name], vae=vaes[1])
    verdict = replay(next(tmp_path.glob("*.pkl")))
    assert (verdict.mismatch, "also in plain torch" in verdict.checked) == (None, True)
