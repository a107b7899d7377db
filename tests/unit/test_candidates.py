"""Every candidate against a plain VAE, on each device. On a CPU the kernels' references stand in for them."""

import itertools

import pytest
import torch
from places import SEEDED_MIXED
from plain_vaes import EAGER, PlainKL, PlainWan, kernels_on, noise, run_engine
from torch.nn import functional as F

from rocm_ninodes.accuracy import EXACT, is_close
from rocm_ninodes.device import halves, pace
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.operations import gemm
from rocm_ninodes.operations.context import Tiling
from rocm_ninodes.operations.convolution import choice, fused
from rocm_ninodes.operations.convolution.description import Conv, Padding
from rocm_ninodes.operations.cpu.rounding import round_in_place
from rocm_ninodes.tuning.candidates import Candidate, in_each_library
from rocm_ninodes.vae.conv3x3 import conv3x3
from rocm_ninodes.vae.layers import conv1x1, rms_norm
from rocm_ninodes.vae.stream import Stream
from rocm_ninodes.vae.workspace import Workspace

KL, WAN = PlainKL(), PlainWan()
JOBS = [
    ("KL decode", KL, KL.decode, noise(1, 1, 9, 19, 4)),
    ("KL encode", KL, KL.encode, noise(1, 1, 15, 37, 3)),
    ("WAN 2.1 decode", WAN, WAN.decode, noise(1, 3, 3, 9, 16)),
]


def workspace(device, weights, *, mixed=False, algorithm=None, tile=32):
    kernels = kernels_on(device, torch.float32, mixed)
    return Workspace(
        device, torch.float32, Tiling(tile, 1, 1), weights, algorithm=algorithm, kernels=kernels, mixed=mixed
    )


def skip_unless_it_applies(candidate, *cases):
    if all(objections := [candidate.objection(*case) for case in cases]):
        pytest.skip(objections[0])


def largest_error(device, mixed, jobs=JOBS, **options):
    """Over the jobs, with what ran."""
    kernels, errors, ran = kernels_on(device, torch.float32, mixed), [], set()
    for network, plain, compute, clip in jobs:
        expected = compute(clip)
        outcome = run_engine(network, plain.weights, clip, 32, device=device, mixed=mixed, kernels=kernels, **options)
        errors.append(float((outcome.output - expected).abs().max() / (expected.max() - expected.min())))
        ran |= {*outcome.algorithms, *outcome.products}
    return max(errors), ran


@pytest.mark.parametrize(
    "candidate", [each for each in choice.CANDIDATES if each.label != "fused-direct"], ids=lambda c: c.name
)
def test_a_convolution_gives_the_plain_result(device, candidate):
    ws = workspace(device, {}, mixed=candidate.coarse)
    layers = [Conv(torch.empty(outputs, 32, 1, 3, 3), None, scale) for outputs, scale in ((32, 1), (32, 0.5), (3, 1))]
    skip_unless_it_applies(candidate, *((ws, each) for each in layers))
    error, ran = largest_error(device, candidate.coarse, algorithm=candidate.name)
    assert candidate.label in ran
    assert 2e-5 < error < SEEDED_MIXED if candidate.coarse else error < EXACT / 10


@pytest.mark.parametrize("candidate", gemm.CANDIDATES, ids=lambda each: each.name)
@pytest.mark.parametrize("algorithm", ["winograd", "fused-winograd"])
def test_a_product_gives_the_plain_result(device, candidate, algorithm):
    skip_unless_it_applies(candidate, (workspace(device, {}, mixed=candidate.coarse), gemm.Shape()))
    error, ran = largest_error(device, candidate.coarse, JOBS[::2], algorithm=algorithm, product=candidate.name)
    assert {candidate.label, algorithm} <= ran
    assert error < (SEEDED_MIXED if candidate.coarse else EXACT / 10)


@pytest.mark.parametrize("gain", [1e7, 1e-4])
@pytest.mark.parametrize(
    ("mixed", "algorithm", "product"),
    [
        (True, "fused-paired", "fused-half"),
        (True, "fused-half", "fused-half"),
        (True, "unfolded-half", "half"),
        (False, "fused-winograd", "fused-split"),
        (False, "winograd", "split"),
    ],
)
def test_a_huge_or_tiny_residual_stream_neither_overflows_nor_vanishes(device, gain, mixed, algorithm, product):
    jobs = []
    for network, plain, _, clip in JOBS[::2]:
        loud = type(plain)()
        loud.decode(clip)
        writers = ("conv_in", "conv2", "proj_out", "decoder.conv1", "residual.6", "proj")  # all that add to the stream
        for name, weight in loud.weights.items():
            passing = name.endswith(".bias") and any(word in name for word in ("sample.", "shortcut", "time_conv"))
            if passing or (name.rpartition(".")[0].endswith(writers) and name.startswith("decoder.")):
                weight *= gain
        jobs.append((network, loud, loud.decode, clip))
    error, _ = largest_error(device, mixed, jobs, algorithm=algorithm, product=product)
    assert error < (SEEDED_MIXED if mixed else EXACT / 10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_use_the_same_kernel(device, dtype):
    for network, plain, compute, clip in JOBS:
        expected, kernels = compute(clip), kernels_on(device, dtype)
        outcome = run_engine(network, plain.weights, clip, 32, dtype, device, kernels=kernels, algorithm="fused-direct")
        assert outcome.algorithms["fused-direct"] >= 9
        assert (outcome.output - expected).abs().mean() < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 6e4, 1e30])
def test_halves_keep_fp32s_accuracy_at_any_size(size):
    a, b = noise(40, 64) * size, noise(24, 64, seed=1)
    units = [halves.unit_of(halves.peak_of(each)) for each in (a, b)]
    left, right = halves.operand(a, units[0], split=True), halves.operand(b, units[1], split=True, right=True)
    error = (left.double() @ right.double().T * units[0] * units[1] - a.double() @ b.double().T).abs().max()
    assert error <= 1e-5 * size
    assert ((round_in_place(a.clone()) - a).abs() <= a.abs() * 2**-11).all()


@pytest.mark.parametrize(
    "padding", [Padding("replicate", "replicate"), Padding("reflect", "replicate", 1), Padding(ahead=1)], ids=str
)
@pytest.mark.parametrize("algorithm", ["direct", "winograd", "fused-winograd", "fused-paired", "fused-half"])
@pytest.mark.parametrize(("frames", "together"), [(1, 4), (2, 1), (6, 2)])
def test_any_padding_streams_as_the_whole_clip_would(device, padding, algorithm, frames, together):
    plain, clip = PlainWan(), noise(frames, 7, 37, 32)

    def whole(name, x):
        x = F.silu(plain.norm("n", x))
        for sides, mode in (
            ((1, 1, 1, 1, 0, 0), padding.space),
            ((0, 0, 0, 0, 2 - padding.ahead, padding.ahead), padding.time),
        ):
            x = torch.cat(
                [F.pad(each, sides, mode.replace("zeros", "constant")) for each in x.split(1 if sides[0] else 99, 2)], 2
            )
        return plain.conv(name, x, 32, 3, 3, 3, padding=[0, 0])

    x = plain.conv("in", clip.movedim(3, 0)[None], 32, 1, 1, 1)
    expected = (x + whole("b", whole("a", x)))[0].movedim(0, 3)
    mixed = algorithm in ("fused-paired", "fused-half")
    ws, chunks = workspace(device, plain.weights, mixed=mixed, algorithm=algorithm), []
    for stream, (chunk,) in Stream(ws).split(together, clip):
        x = conv1x1(ws, "in", ws.admit(chunk))
        h = stream.conv("a", x, before=rms_norm(ws, "n", x), padding=padding)
        skip = stream.delay("skip", x, 2 * padding.ahead, h)
        chunks.append(stream.conv("b", h, before=rms_norm(ws, "n", h), padding=padding, add_to=skip).cpu().clone())
    assert set(ws.tally.algorithms) == {algorithm}
    assert is_close(torch.cat(chunks), expected, torch.float16 if mixed else torch.float32)


def test_cached_pieces_fit_the_cache_and_cover_the_layer(monkeypatch):
    monkeypatch.setattr(fused, "CACHE_BYTES", 2 << 20)
    sizes = []

    def launch(grid, *arguments, each):
        if each.name.startswith("winograd"):
            sizes.append(arguments[5 if "input" in each.name else 0].nbytes)
        EAGER[each](grid, *arguments)

    weights, x = {"c.weight": noise(32, 32, 3, 3) / 17, "c.bias": noise(32)}, noise(1, 100, 130, 32)
    kernels = Kernels({each: lambda *a, each=each: launch(*a, each=each) for each in EAGER}, "")
    ws = Workspace(
        x.device, x.dtype, Tiling(1024, 1 << 30, 1), weights, algorithm="fused-winograd-cached", kernels=kernels
    )
    expected = F.conv2d(x.movedim(3, 1), *weights.values(), padding=1).movedim(1, 3)
    assert is_close(conv3x3(ws, "c", x), expected, torch.float32)
    assert 1 << 20 < 2 * max(sizes) + 64 * 32 * 32 * 4 <= 2 << 20
    assert len(sizes) > 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_bound_passes_rounding_and_fails_a_wrong_tap_or_a_few_percent(dtype):
    x, weight = noise(1, 32, 3, 20, 20).to(dtype).float(), noise(32, 32, 3, 3, 3, seed=1).to(dtype).float()
    right, wrong = F.conv3d(x, weight), weight.clone()
    wrong[:, :, 0, 0, 0] = weight[:, :, 0, 0, 1]
    by_tap = sum(F.conv3d(x[:, :, tap : tap + 1], weight[:, :, tap : tap + 1]).to(dtype) for tap in range(3))
    assert is_close(by_tap, right.to(dtype), dtype)
    for result in (F.conv3d(x, wrong), right * 1.06, right * 1.02, right * torch.nan):
        assert not is_close(result.to(dtype), right.to(dtype), dtype)


def test_the_blas_library_is_put_back_after_an_error():
    before = torch.backends.cuda.preferred_blas_library()

    def multiply():
        raise KeyboardInterrupt(str(torch.backends.cuda.preferred_blas_library()))

    _, _, twin = in_each_library(Candidate("blas", lambda: multiply, "blas"))
    with pytest.raises(KeyboardInterrupt, match="Cublaslt"):
        twin.run()()
    assert torch.backends.cuda.preferred_blas_library() == before


@pytest.mark.parametrize("rate", [3e12, 25e12, 400e12])
def test_the_host_waits_about_twice_a_second_at_any_speed(monkeypatch, rate):
    waits, work = [0.0], 0
    monkeypatch.setattr(pace.time, "perf_counter", lambda: waits[-1])
    monkeypatch.setattr(pace, "synchronize", lambda device: waits.append(work / rate))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    keeper = pace.Pace(torch.device("cuda"))
    for step in range(3000):
        keeper.queued(work := step * rate / 100)
    assert 45 <= len(waits) - 1 <= 61
    assert max(b - a for a, b in itertools.pairwise(waits[1:])) < 1.1
    count = len(waits)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    keeper.queued(2 * work)
    assert len(waits) == count, "nothing may wait while a graph is captured"
