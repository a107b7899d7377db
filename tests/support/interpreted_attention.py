"""The fused attention in Triton's interpreter. `test_fused_attention.py` runs this file in a process of its own."""

import functools
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from plain_vaes import CPU, hardware, noise
from torch.nn import functional as F

from rocm_ninodes.accuracy import error_of
from rocm_ninodes.kernels.compiler import launcher
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.ops import ATTENTION_OPERATIONS
from rocm_ninodes.kernels.ops.attention import TILINGS
from rocm_ninodes.operations.attention import fused

DTYPES = [torch.float16, torch.bfloat16]
VARIANTS = [each for operation in ATTENTION_OPERATIONS for each in operation.variants]


@pytest.fixture(autouse=True, scope="module")
def _kernels():
    kernels = Kernels({each: launcher(each) for each in VARIANTS}, forced=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCM_NINODES_KERNELS", "force"), patch.setattr(fused, "prepared", lambda *arguments: kernels)
        yield


def attend(q, k, v, mask=None, scale=None, tiling=0):
    kernel = fused.FusedAttention(hardware(), CPU)
    assert kernel.objection(q, k, v, mask, tiling) is None
    return kernel(q, k, v, torch.full_like(q, torch.nan), mask, scale, tiling)


def assert_as_exact_as_torch(q, k, v, mask=None, scale=None, tiling=0):
    plain = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    wide = mask if mask is None or mask.dtype == torch.bool else mask.double()
    truth = plain(q.double(), k.double(), v.double(), wide)
    ours, theirs = (error_of(each, truth, 0) for each in (attend(q, k, v, mask, scale, tiling), plain(q, k, v, mask)))
    assert ours.rms <= 1.5 * theirs.rms + 1e-9
    assert ours.largest <= 1.5 * theirs.largest + 1e-9


def tensors(dtype, size, queries, keys, batch=1, heads=1, share=1, strided=True):
    shapes = [
        (batch, length, count, size) for length, count in ((queries, heads * share), (keys, heads), (keys, heads))
    ]
    parts = [noise(*shape, seed=seed).to(dtype).transpose(1, 2) for seed, shape in enumerate(shapes)]
    return parts if strided else [each.contiguous() for each in parts]


@settings(max_examples=20, phases=[Phase.generate])
@given(
    dtype=st.sampled_from(DTYPES),
    size=st.sampled_from([64, 128]),
    queries=st.sampled_from([1, 2, 17, 127, 129, 257]),
    keys=st.sampled_from([1, 2, 31, 33, 64, 65, 128, 191]),
    counts=st.sampled_from([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 2)]),
    strided=st.booleans(),
    scale=st.sampled_from([None, 0.03, 0.5, -0.1, 0.0]),
    masking=st.sampled_from([None, None, "bool", "bias"]),
    tiling=st.integers(0, TILINGS - 1),
)
def test_any_shape_scale_and_mask(dtype, size, queries, keys, counts, strided, scale, masking, tiling):
    q, k, v = tensors(dtype, size, queries, keys, *counts, strided)
    bias = noise(len(q), 1, 1, keys, seed=9)
    mask = {"bool": (bias > 0).index_fill(3, torch.tensor([keys - 1]), True), "bias": (3 * bias).to(dtype)}.get(masking)
    assert_as_exact_as_torch(q, k, v, mask, scale, 0 if masking else tiling)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [
        "huge",
        "vast",
        "large",
        "dominant first",
        "dominant last",
        "rising",
        "falling",
        "long tail",
        "offset",
        "large values",
    ],
)
def test_hard_scores(dtype, case):
    q, k, v = tensors(dtype, 128, 24, 1500 if case == "long tail" else 200)
    line = q[0, 0, 0].sign()
    if gain := {"large": 12, "huge": 30, "vast": 8000}.get(case):
        q, k = q * gain, k * gain
    elif case in ("rising", "falling"):
        q, k = q + line, k + line * torch.linspace(0, 9 if case == "rising" else -9, 200)[:, None].to(dtype)
    elif case == "offset":
        v = v + 8
    elif case == "large values":
        q, k, v = q + line, k + line * torch.linspace(6, 0, 200)[:, None].to(dtype), v * (torch.finfo(dtype).max / 1e4)
    else:
        q, v = q / 4 + line, v + 1
        k[0, 0, -1 if case == "dominant last" else 0] = line * (1.1 if case == "long tail" else 5)
    assert_as_exact_as_torch(q, k, v)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masks_as_padded_prompts_have_them(dtype):
    (q, k, v), lowest = tensors(dtype, 64, 5, 150, batch=2, heads=2), torch.finfo(dtype).min
    for value in (-math.inf, lowest, -1e4):
        mask = torch.zeros(2, 1, 1, 150, dtype=dtype)
        mask[0, ..., 9:], mask[1, ..., :140] = value, value  # padded on the right, and on the left
        assert_as_exact_as_torch(q, k, v, mask.expand(2, 2, 5, 150))
    assert_as_exact_as_torch(q, k, v, noise(1, 2, 1, 150).to(dtype))
    assert not attend(q, k, v, torch.zeros(150, dtype=torch.bool)).any()
    assert attend(q, k, v, torch.full((1, 150), lowest, dtype=dtype)).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masked", [False, True])
def test_a_nan_reaches_the_output_and_all_else_repeats_bit_for_bit(dtype, masked):
    mask = torch.ones(70, dtype=torch.bool) if masked else None
    clean = attend(*tensors(dtype, 64, 3, 70, heads=2), mask)
    for index in range(3):
        parts = tensors(dtype, 64, 3, 70, heads=2)
        parts[index][0, 1, 2, 5] = torch.nan
        result = attend(*parts, mask)
        assert result[0, 1, 2, 5].isnan()
        assert torch.equal(result[0, 0], clean[0, 0])


def test_launches_and_scratch_are_cut_to_their_limits(monkeypatch):
    q, k, v = tensors(torch.float16, 64, 300, 70, batch=2, heads=3, share=2)
    whole = attend(q, k, v)
    monkeypatch.setattr(fused, "LAUNCH_FLOPS", 1)
    assert torch.equal(attend(q, k, v), whole)


def test_offsets_above_two_to_the_31():
    """Only the pages that are touched take memory."""
    room, step = torch.empty(2**32 + 2**20, dtype=torch.float16), 2**31 + 64
    for strides in ((step, 0, 64, 1), (0, step, 64, 1), (0, 0, step, 1)):
        shape = [2 if each == step else 1 for each in strides[:2]] + [2, 64]
        q, k, v, out = (room.as_strided(shape, strides, 1024 * index) for index in range(4))
        for seed, each in enumerate((q, k, v)):
            each.copy_(noise(*shape, seed=seed))
        fused.FusedAttention(hardware(), CPU)(q, k, v, out, None, None)
        assert torch.equal(out, attend(q.clone(), k.clone(), v.clone()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", [33, 65, 130])
def test_a_first_maximum_far_below_zero_is_redone(dtype, keys):
    q, k, v = tensors(dtype, 128, 5, keys)
    q[..., 0], k[..., 0] = 6e4, 0
    k[:, :, (keys - 1) // 64 * 64 if keys > 64 else 32 :, 0] = -4e4  # the ragged end, which is read first
    for tiling in range(TILINGS):
        assert_as_exact_as_torch(q, k, v, tiling=tiling)
