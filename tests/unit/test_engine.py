import dataclasses
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import ROOT
from plain_vaes import CPU, GB, PlainKL, PlainWan, hardware, job_for, noise, run_engine

from rocm_ninodes.bench.gauges import flop_counter, unfolding
from rocm_ninodes.errors import BudgetError, NinodesError, NonFiniteError, UnsupportedError
from rocm_ninodes.operations.context import Tiling
from rocm_ninodes.operations.cpu import large_weights
from rocm_ninodes.operations.cpu.onednn import has_onednn
from rocm_ninodes.policy import Policy, policy_for
from rocm_ninodes.store import Store
from rocm_ninodes.vae import networks
from rocm_ninodes.vae.conv3x3 import conv3x3
from rocm_ninodes.vae.engine import run_plan
from rocm_ninodes.vae.families.record import Family, Network, Scales
from rocm_ninodes.vae.layers import group_norm
from rocm_ninodes.vae.networks import NETWORKS, find_network
from rocm_ninodes.vae.plan import best_plan, make_plan
from rocm_ninodes.vae.workspace import Workspace

ALGORITHMS = ["direct", "shifted", "winograd", "winograd-onednn", "winograd-grouped"]
KL, WAN = PlainKL(), PlainWan()
KL.decode(noise(1, 1, 2, 2, 4)), KL.encode(noise(1, 1, 4, 4, 3)), WAN.decode(noise(1, 2, 2, 2, 16))
GENERIC = policy_for(hardware(), {})
sizes = st.integers(1, 23)


@pytest.fixture(scope="session", params=ALGORITHMS)
def algorithm(request, device):
    if "-" in request.param and not has_onednn(device, torch.float32):
        pytest.skip("it needs oneDNN")
    return request.param


def assert_same(result, expected):
    assert result.shape == expected.shape
    assert (result - expected).abs().max() <= 5e-5 * max(1, expected.abs().max())


@settings(max_examples=6)
@given(height=sizes, width=sizes, batch=st.integers(1, 2), tile=st.sampled_from([0, 32, 48]))
def test_every_algorithm_decodes_an_image_of_any_size(device, algorithm, height, width, batch, tile):
    latent = noise(batch, 1, height + 1, width, 4)
    outcome = run_engine("KL decode", KL.weights, latent, tile, device=device, algorithm=algorithm)
    assert outcome.algorithms[algorithm] >= batch
    assert_same(outcome.output, KL.decode(latent))


@settings(max_examples=4)
@given(frames=st.integers(1, 8), height=st.integers(1, 9), width=st.integers(1, 9), together=st.sampled_from([1, 2, 4]))
@pytest.mark.no_cover
def test_every_algorithm_streams_a_clip_of_any_size(device, algorithm, frames, height, width, together):
    latent = noise(2, frames, height, width, 16)
    plan = make_plan(job_for("WAN 2.1 decode", WAN.weights, latent.shape), GENERIC, 48)
    plan = dataclasses.replace(plan, tiling=dataclasses.replace(plan.tiling, frames=together))
    outcome = run_plan(plan, WAN.weights, latent, device, algorithm=algorithm)
    assert outcome.algorithms[algorithm]
    assert_same(outcome.output, WAN.decode(latent))


@settings(max_examples=10)
@given(height=sizes, width=sizes, tile=st.sampled_from([0, 32]))
def test_an_image_of_any_size_encodes(device, height, width, tile):
    image = noise(1, 1, 2 * height + 4, 2 * width + 6, 3)
    assert_same(
        run_engine("KL encode", KL.weights, image, tile, device=device, algorithm="winograd").output, KL.encode(image)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_never_use_winograd(device, dtype):
    latent = noise(1, 1, 6, 7, 4)
    outcome = run_engine("KL decode", KL.weights, latent, dtype=dtype, device=device, algorithm="winograd")
    assert set(outcome.algorithms) == {"direct"}
    assert 1e-5 < (outcome.output - KL.decode(latent)).abs().mean() < 4 * torch.finfo(dtype).eps


def test_winograd_and_folded_upsampling_save_multiplications():
    def flops(work):
        with flop_counter() as counter:
            work()
        return counter.get_total_flops()

    latent = noise(1, 1, 24, 24, 4)
    direct, winograd = (
        flops(lambda a=a: run_engine("KL decode", KL.weights, latent, algorithm=a)) for a in ALGORITHMS[:3:2]
    )
    assert direct < 0.95 * flops(lambda: KL.decode(latent))
    assert winograd < 0.55 * direct


def test_statistics_survive_a_large_mean(device):
    x = noise(1, 90, 90, 32) * 0.01 + 1000
    ws = Workspace(device, torch.float32, Tiling(32, 1, 1), {"n.weight": torch.ones(32), "n.bias": torch.zeros(32)})
    activation = group_norm(ws, "n", x.to(device))
    assert torch.allclose(
        activation.scale.cpu().double(), (x.double().var((0, 1, 2), correction=0) + 1e-6).rsqrt(), rtol=2e-3
    )


def test_the_race_is_stored_and_later_runs_repeat_bit_for_bit(device, tmp_path):
    latent, state = noise(1, 1, 25, 25, 4), torch.get_rng_state()
    first = run_engine("KL decode", KL.weights, latent, device=device, store=Store(tmp_path / "choices.json"))
    stored = (tmp_path / "choices.json").read_bytes()
    second = run_engine("KL decode", KL.weights, latent, device=device, store=Store(tmp_path / "choices.json"))
    assert b"winograd" in stored
    assert b"null" not in stored
    assert stored == (tmp_path / "choices.json").read_bytes()
    assert torch.equal(first.output, second.output)
    assert torch.equal(state, torch.get_rng_state())
    assert_same(first.output, KL.decode(latent))


def test_without_a_convolution_library_only_portable_algorithms_race(tmp_path):
    with unfolding():
        run_engine("KL decode", KL.weights, noise(1, 1, 25, 25, 4), store=Store(tmp_path / "choices.json"))
    assert "winograd" in (tmp_path / "choices.json").read_text()
    assert "onednn" not in (tmp_path / "choices.json").read_text()


def test_progress_rises_to_one_in_small_steps_and_may_cancel(device):
    shares = []
    run_engine("KL decode", KL.weights, noise(2, 1, 40, 40, 4), 32, device=device, on_progress=shares.append)
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    assert max(b - a for a, b in itertools.pairwise(shares)) < 0.1

    def cancel(share):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_engine("KL decode", KL.weights, noise(1, 1, 4, 4, 4), on_progress=cancel)


def test_a_non_finite_result_names_its_batch_item(device):
    latent = noise(2, 1, 4, 4, 4)
    latent[1] = torch.inf
    with pytest.raises(NonFiniteError, match="batch item 1"):
        run_engine("KL decode", KL.weights, latent, device=device)


@pytest.mark.parametrize("network", ["KL decode", "WAN 2.1 decode"])
def test_a_missing_or_misshapen_weight_is_refused_before_anything_runs(network):
    weights, shape = (KL.weights, (1, 1, 4, 4, 4)) if network == "KL decode" else (WAN.weights, (1, 2, 4, 4, 16))
    for name in (name for name in NETWORKS[network].select(weights) if not name.endswith(".bias")):
        wrong = torch.zeros(
            weights[name].shape[0] + (weights[name].ndim == 1 or "gamma" in name), *[5] * (weights[name].ndim - 1)
        )
        with pytest.raises(UnsupportedError):
            best_plan(job_for(network, {**weights, name: wrong}, shape), GENERIC)
    with pytest.raises(UnsupportedError, match="has no weight"):
        best_plan(
            job_for(network, {name: each for name, each in weights.items() if "bias" not in name}, shape), GENERIC
        )


def test_networks_are_found_by_their_names():
    assert [find_network(KL.weights, way) for way in ("decode", "encode")] == ["KL decode", "KL encode"]
    with pytest.raises(UnsupportedError, match="no encoder"):
        find_network(WAN.weights, "encode")


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_automatic_tile_follows_the_budget_within_its_range(kind):
    job, tiles = job_for("KL decode", KL.weights, (1, 1, 1024, 1024, 4), kind=kind), []
    budget = 64 * GB
    for _ in range(3):
        plan = make_plan(job, Policy("gfx1151", budget, 64 * GB, False))
        assert plan.scratch_bytes <= budget
        tiles.append(plan.tiling.tile)
        budget = plan.scratch_bytes - 1
    with pytest.raises(BudgetError, match="needs .* is free"):
        make_plan(job, Policy("gfx1151", GB, 64 * GB, False))
    assert tiles == [1024, 896, 768]


def test_a_users_tile_is_honoured_and_a_tiny_one_is_refused():
    job = job_for("KL decode", KL.weights, (1, 1, 64, 64, 4))
    assert [make_plan(job, GENERIC, tile).tiling.tile for tile in (64, 4096)] == [64, 4096]
    with pytest.raises(NinodesError, match="at least 32"):
        make_plan(job, GENERIC, 8)


def test_attention_chunks_keep_the_policys_margin():
    job = job_for("KL decode", KL.weights, (1, 1, 64, 64, 4))
    generic, tuned = (
        make_plan(job, Policy(name, GB, GB, True)).tiling.attention_values for name in ("generic", "gfx1151")
    )
    assert generic / tuned == pytest.approx(1.5)


def test_an_output_that_cannot_fit_is_refused_with_both_sizes():
    with pytest.raises(NinodesError, match=r"alone takes 12\.00 GB.* 1\.00 GB") as raised:
        make_plan(job_for("KL decode", KL.weights, (256, 1, 1024, 1024, 4)), Policy("generic", GB, GB, True))
    assert not isinstance(raised.value, BudgetError)


def test_a_longer_clip_needs_more_work_but_no_more_scratch():
    short, long = (best_plan(job_for("WAN 2.1 decode", WAN.weights, (1, t, 40, 40, 16)), GENERIC) for t in (9, 89))
    assert long.scratch_bytes == short.scratch_bytes
    assert long.work / short.work == pytest.approx(353 / 33, rel=0.05)


def test_one_frame_keeps_no_state_and_skips_the_zero_taps():
    latent = noise(1, 6, 6, 16)
    ws = Workspace(CPU, torch.float32, Tiling(1024, 1 << 20, 1 << 20), WAN.weights)
    with flop_counter() as ours:
        list(NETWORKS["WAN 2.1 decode"].run(ws, latent))
    with flop_counter() as plain:
        WAN.decode(latent[None])
    assert not [slot for slot in ws.buffers.slots if slot.startswith("carried")]
    assert ours.get_total_flops() < 0.37 * plain.get_total_flops()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's high-water mark")
def test_the_plan_covers_the_memory_that_a_run_really_takes():
    settings = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}  # so that what is freed goes back to the system
    settings.pop("THP_MEM_ALLOC_ENABLE", None)  # huge pages round each buffer up
    output = subprocess.check_output([sys.executable, ROOT / "tests" / "support" / "real_memory.py"], env=settings)
    shares = json.loads(output)
    assert len(shares) == 4
    assert all(0.4 < share <= 1 for share in shares.values()), shares


def test_a_family_is_one_record(monkeypatch):
    def decode(ws, z):
        yield conv3x3(ws, "up", ws.admit(z), scale=2)

    family = Family("Toy 1.0", {"decode": Network(decode, "up.weight", ("up.",))}, lambda names: Scales(2), {})
    monkeypatch.setattr(networks, "FAMILIES", [family])
    monkeypatch.setitem(NETWORKS, "Toy 1.0 decode", family.networks["decode"])
    plain, latent = PlainKL(), noise(1, 1, 5, 9, 4)
    expected = plain.conv("up", torch.nn.functional.interpolate(latent[0].movedim(3, 1), scale_factor=2), 3, 3, 3)
    network = find_network(plain.weights, "decode")
    assert networks.family_of(network) is family
    assert_same(run_engine(network, plain.weights, latent).output[0], expected.movedim(1, 3))


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize(
    ("shape", "algorithm"),
    [((2, 5, 7), "unfolded"), ((1, 3, 3), "unfolded"), ((3, 13, 20), "winograd-streamed"), ((9, 40, 31), "direct")],
)
def test_a_layer_with_more_weights_than_picture_reads_them_in_place(monkeypatch, shape, algorithm, library):
    (
        monkeypatch.setattr(large_weights, "LEAST_WEIGHTS", 1),
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", library),
    )
    weights = {"c.weight": noise(70, 136, 3, 3, 3) / 60, "c.bias": noise(70)}
    x, residual = noise(*shape, 136), noise(*shape, 70, seed=1)
    padded = torch.nn.functional.pad(x.movedim(3, 0), (1, 1, 1, 1, 2, 0))
    expected = torch.nn.functional.conv3d(padded, *weights.values()).movedim(0, 3) + residual
    ws = Workspace(torch.device("cpu"), torch.float32, Tiling(1024, 1 << 20, 1), weights)
    assert (conv3x3(ws, "c", x, add_to=residual) - expected).abs().max() < 2e-5 * expected.abs().max()
    assert ws.tally.algorithms == {algorithm: 1}
