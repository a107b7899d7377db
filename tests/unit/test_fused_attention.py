"""The fused attention's own limits, and its place among the other ways to do a call."""

import dataclasses
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from counting import python_calls
from forcing import prefer
from places import ROOT, lacks
from plain_vaes import CPU, EAGER, hardware, noise
from torch.nn import functional as F

from rocm_ninodes.accuracy import is_close
from rocm_ninodes.kernels import backends, launch
from rocm_ninodes.operations.attention import fused
from rocm_ninodes.operations.attention.rewrites import FUSED
from rocm_ninodes.operations.attention.routing import DirectCalls, Router
from rocm_ninodes.store import Store
from rocm_ninodes.tuning import tuner

STRIX = hardware("gfx1151", "cuda")


@pytest.mark.skipif(lacks("Triton", importlib.util.find_spec("triton")), reason="Triton is optional")
def test_the_kernel_itself_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", str(ROOT / "tests" / "support" / "interpreted_attention.py")]
    result = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.fixture
def router(monkeypatch, tmp_path):
    """With the kernels' references in their place. `asked` has the variants that were made ready."""
    asked = []
    (
        monkeypatch.setattr(launch, "_devices", {}),
        monkeypatch.setattr(backends.SHIPPED, "unavailable_reason", lambda: None),
    )
    monkeypatch.setattr(launch, "failures", lambda variants, *others: asked.extend(variants) or {})
    monkeypatch.setattr(backends.SHIPPED, "load", lambda variant, *where: EAGER[variant])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(fused, "LEAST_SCORES", 64), prefer(monkeypatch, tuner, FUSED)
    made = Router(tuner.Tuner(Store(tmp_path / "races"), CPU, cautious=True), fused.FusedAttention(STRIX, CPU))
    made.is_dense, made.asked = lambda attention: attention is plain, asked
    return made


def plain(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, scale=None, **others):
    if not skip_reshape:
        q, k, v = (each.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for each in (q, k, v))
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def with_rounded_scores(q, k, v, heads, mask=None, scale=None, skip_output_reshape=False):
    """As inexact as the attentions of ComfyUI's that keep their scores in 16 bits."""
    q, k, v = (each.unflatten(2, (-1, 64)).transpose(1, 2) for each in (q, k, v))
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    scores = (q @ k.mT * (scale or 0.125)).float()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask[:, None]
    out = scores.softmax(-1).to(v) @ v
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.3}, {"skip_output_reshape": True}, {"mask": noise(2, 1, 20).half()}, {"mask": noise(1, 20) > 0}],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize("broken", [False, True])
def test_where_stock_is_the_inexact_one_fp32_decides(router, monkeypatch, options, broken):
    router.is_dense, (q, k, v) = lambda attention: True, joined()
    given = q + 3, k + 3, v, 4
    stock, right = (each(*given, **options) for each in (with_rounded_scores, plain))
    assert not is_close(stock, right, torch.float16)
    if broken:
        own = fused.FusedAttention.__call__
        monkeypatch.setattr(fused.FusedAttention, "__call__", lambda *arguments: own(*arguments).mul_(1.01))
        monkeypatch.setattr(tuner, "clear_winner", lambda key, names, times, size: FUSED if times[FUSED] else "stock")
    result = router.override()(with_rounded_scores, *given, **options)
    assert is_close(result, stock if broken else right, torch.float16)
    assert router.tuner.counts == ({} if broken else {FUSED: 1})


def test_a_first_call_with_vast_scores_passes_where_it_is_no_worse_than_torch(router):
    q, k, v = joined()
    router.override()(plain, q * 170, k * 170, v, 4)
    ((_, times),) = router.tuner.store.items()
    assert (all(times.values()), router.tuner.counts) == (True, {FUSED: 1})


def test_a_race_against_one_hosts_code_does_not_serve_another(router):
    for host in ("old", "new", "old"):
        dataclasses.replace(router, host=host, _choices={}).override()(plain, *joined(), 4)
    assert len(router.tuner.store.items()) == 2


def test_an_earlier_override_gets_a_function_with_stocks_name(router):
    def theirs(attention, *args, **options):
        assert attention.__name__ == "plain"
        return attention(*args, **options)

    router.override(theirs)(plain, *joined(), 4)
    assert router.tuner.counts == {FUSED: 1}


def test_a_warm_call_that_stock_has_won_makes_few_python_calls(router, monkeypatch):
    prefer(monkeypatch, tuner, "stock")
    attend, given = router.override(), joined()
    with DirectCalls(router):
        attend(plain, *given, 4)
    assert 0 < python_calls(attend, plain, *given, 4) - python_calls(plain, *given, 4) <= 30


def joined(dtype=torch.float16, size=64, keys=20):
    return [
        noise(2, length, heads * size, seed=at).to(dtype)
        for at, (length, heads) in enumerate([(9, 4), (keys, 2), (keys, 2)])
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.3}, {"skip_output_reshape": True}, {"mask": noise(2, 1, 20).half()}, {"mask": noise(1, 20) > 0}],
    ids=lambda options: "".join(options),
)
def test_it_races_on_the_models_own_tensors_and_readies_only_what_it_needs(router, options):
    result = router.override()(plain, *joined(), 4, **options)
    assert is_close(result, plain(*joined(), 4, **options), torch.float16)
    assert router.tuner.counts == {FUSED: 1}
    assert {(each.dtype, each.constants["HEAD"]) for each in router.asked} == {("fp16", 64)}
    ((_, times),) = router.tuner.store.items()
    assert (f"{FUSED}+tiles2" in times) == ("mask" not in options)


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        (joined(torch.float32), {}, "needs fp16 or bf16"),
        (joined(size=80), {}, "heads of 64 or 128 channels, and the model's have 80"),
        (joined(keys=3), {}, "too small"),
        (joined(), {"mask": noise(9, 20).half()}, "differs from query to query"),
        (joined(), {"attn_precision": torch.float32}, "in fp32 has been asked for"),
        (joined(), {"window": 3}, "passes window"),
        ([each.flatten()[1 : 1 + 1024].view(1, 8, 128) for each in joined()], {"heads": 2}, "lie oddly"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_with_anything_that_it_lacks_it_stands_aside_and_says_why(router, tensors, options, words):
    options = {"heads": 4, **options}
    assert torch.equal(router.override()(plain, *tensors, **options), plain(*tensors, **options))
    assert (words in router.declined[1], router.asked, router.tuner.counts) == (True, [], {})


def test_a_chosen_attention_stands_and_only_its_dense_calls_are_served(router):
    def quantized(q, k, v, heads, **options):
        return plain(q, k, v, heads, **options) if options else torch.zeros_like(q)

    def sparse(attention, q, *others, **options):
        return attention(q, *others, **options) if options else torch.ones_like(q)

    with DirectCalls(router):
        assert not router.override()(quantized, *joined(), 4).any()
        assert router.override(sparse)(plain, *joined(), 4).eq(1).all()
        assert not router.tuner.counts
        router.override()(quantized, *joined(), 4, scale=0.2), router.override(sparse)(plain, *joined(), 4, scale=0.2)
    assert router.tuner.counts == {FUSED: 2}


@pytest.mark.parametrize("options", [{}, {"attn_mask": noise(4, 1, 20).half()}, {"is_causal": True}], ids=list)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, lambda each: each])
def test_a_direct_call_of_torch_is_reached_and_keeps_the_layout_of_its_queries(router, options, layout):
    q, k, v = (layout(each.unflatten(2, (-1, 64)).transpose(1, 2)) for each in joined())
    with DirectCalls(router):
        result = F.scaled_dot_product_attention(q, k, v, **options, enable_gqa=True)
    assert is_close(result, F.scaled_dot_product_attention(q, k, v, **options, enable_gqa=True), torch.float16)
    assert router.tuner.counts[FUSED] == ("is_causal" not in options)
    assert "is_causal" in options or result.stride() == q.stride()


@pytest.mark.parametrize("raced", [False, True], ids=["in the race", "after it"])
def test_a_launch_that_fails_gives_the_right_result_and_one_warning(router, caplog, raced):
    router.fused.objection(*(each.unflatten(2, (-1, 64)).transpose(1, 2) for each in joined()))
    if raced:
        router.override()(plain, *joined(), 4)
    (kernels,) = launch._devices.values()
    kernels.launches.update({each: lambda *arguments: 1 / 0 for each in kernels.launches if "attention" in each.name})
    for _ in range(2):
        assert torch.equal(router.override()(plain, *joined(), 4), plain(*joined(), 4))
    (record,) = caplog.records
    assert "failed to launch" in record.getMessage()
    assert "failed to launch" in router.declined[1]
    assert router.tuner.counts[FUSED] == raced


def test_off_turns_it_off(router, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    router.fused = fused.FusedAttention(STRIX, CPU)
    router.override()(plain, *joined(), 4)
    assert (router.asked, router.tuner.counts) == ([], {})
