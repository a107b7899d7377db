from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_vaes import CPU, noise
from torch.nn import functional as F

from rocm_ninodes.operations.attention import rewrites
from rocm_ninodes.operations.attention.routing import Router
from rocm_ninodes.sampling.prompt import PromptMemo, shared_pass
from rocm_ninodes.store import Store
from rocm_ninodes.tuning.tuner import Tuner


class Attention:
    """Torch's attention behind ComfyUI's signature. It notes what it was given."""

    def __call__(self, q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, **others):
        if not skip_reshape:
            q, k, v = (each.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for each in (q, k, v))
        self.saw = {"contiguous": all(each.is_contiguous() for each in (q, k, v)), "keys": k.shape[2], **others}
        out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def override_for(tuner, previous=None, memo=None):
    return Router(tuner, distinct_rows=memo and memo.distinct_rows).override(previous)


def decided(winner):
    return Tuner(Decided(winner), CPU, cautious=True)


class Decided:
    def __init__(self, winner):
        self.winner = winner

    def get(self, key):
        return {name: [0, 2 - (name == self.winner)] for name in ("stock", *(each.name for each in rewrites.REWRITES))}


def padded(count, length=16, seed=0):
    return torch.cat([noise(2, count, 8, seed=seed), torch.zeros(2, length - count, 8)], 1)


@pytest.mark.parametrize("winner", ["stock", "contiguous heads"])
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("mask", [None, noise(12, 12)])
def test_heads_are_made_contiguous_only_where_that_won(monkeypatch, winner, skip_reshape, key_heads, mask):
    monkeypatch.setattr(rewrites, "LAYOUT_TOKENS", 12)
    tensors = [noise(2, 12, heads, 8, seed=seed) for seed, heads in enumerate([4, key_heads, key_heads])]
    tensors = [each.transpose(1, 2) if skip_reshape else each.flatten(2) for each in tensors]
    attention, options = Attention(), {"skip_reshape": skip_reshape, "skip_output_reshape": key_heads == 2, "extra": 1}
    expected = attention(*tensors, 4, mask, **options)
    result = override_for(decided(winner))(attention, *tensors, 4, mask, **options)
    assert torch.allclose(result, expected, atol=1e-6)
    assert attention.saw == {"contiguous": winner != "stock", "keys": 12, "extra": 1}


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("key_heads", [6, 3])
@pytest.mark.parametrize("mask", [None, (9, 12), (1, 1, 1, 12), (2, 6, 9, 12)], ids=str)
def test_heads_go_in_contiguous_groups_that_fit_the_cache(monkeypatch, device, skip_reshape, key_heads, mask):
    monkeypatch.setattr(rewrites, "CACHE_BYTES", 1800)
    tensors = [noise(2, n, heads, 8, seed=at) for at, (n, heads) in enumerate([(9, 6), *[(12, key_heads)] * 2])]
    tensors = [(each.transpose(1, 2) if skip_reshape else each.flatten(2)).to(device) for each in tensors]
    attention, options = Attention(), {"skip_reshape": skip_reshape, "skip_output_reshape": key_heads == 3}
    options["mask"], sizes, tuner = mask and noise(*mask).to(device), [], decided("grouped heads")

    def watched(q, k, v, heads, **others):
        sizes.append(k.nbytes + v.nbytes)
        return attention(q, k, v, heads, **others)

    expected = attention(*tensors, 6, **options)
    result = override_for(tuner)(watched, *tensors, 6, **options)
    assert torch.allclose(result.cpu(), expected.cpu(), atol=1e-5)
    assert (attention.saw["contiguous"], max(sizes), tuner.counts) == (True, 1536, {"grouped heads": 1})


def test_only_long_sequences_race_and_only_once(tmp_path):
    store, attention = Store(tmp_path / "choices"), Attention()
    for tokens, races in ((4999, 0), (5000, 1), (5100, 1)):
        q = noise(1, tokens, 8)
        override_for(Tuner(store, CPU, cautious=True))(attention, q, q, q, heads=2)
        assert len(store.items()) == races


def test_an_earlier_override_is_chained_and_sees_the_models_own_arguments(monkeypatch):
    monkeypatch.setattr(rewrites, "LAYOUT_TOKENS", 1)
    attention, q = Attention(), noise(1, 6, 8)

    def earlier(function, *args, **kwargs):
        assert args[0] is q
        return 2 * function(*args, **kwargs)

    result = override_for(decided("contiguous heads"), earlier)(attention, q, q, q, heads=2)
    assert attention.saw["contiguous"]
    assert torch.allclose(result, 2 * attention(q, q, q, 2))


@pytest.mark.parametrize(
    ("dtype", "winner", "keys"),
    [
        (torch.float32, "collapsed padding", 4),
        (torch.float32, "stock", 512),
        (torch.bfloat16, "collapsed padding", 512),
    ],
)
@torch.no_grad()
def test_padding_is_collapsed_only_where_accurate_and_faster(dtype, winner, keys):
    memo, layer, attention = PromptMemo(1 << 20, Counter()), torch.nn.Linear(8, 8, dtype=dtype), Attention()
    with memo.attached([layer]):
        q, v = noise(2, 5, 8).to(dtype), layer(padded(3, 512).to(dtype))
        result = override_for(decided(winner), memo=memo)(attention, q, 3 * v, v, 2)
    assert attention.saw["keys"] == keys
    exact = torch.float64 if keys < 512 else dtype  # fp32's own sum over 512 keys is up to 6e-5 off
    assert torch.allclose(result, attention(*(each.to(exact) for each in (q, 3 * v, v)), 2).to(dtype), atol=1e-5)


@torch.no_grad()
def test_padding_is_not_collapsed_for_an_attention_that_takes_no_bias():
    memo, layer, attention = PromptMemo(1 << 20, Counter()), torch.nn.Linear(8, 8), Attention()
    attention.__name__ = "attention_flash"
    with memo.attached([layer]):
        v = layer(padded(3, 512))
        override_for(decided("collapsed padding"), memo=memo)(attention, noise(2, 5, 8), v, v, 2)
    assert attention.saw["keys"] == 512


@given(
    prompts=st.lists(st.tuples(st.integers(0, 16), st.integers(0, 2)), max_size=30),
    limit=st.sampled_from([0, 900, 1 << 20]),
)
def test_projections_are_right_for_any_sequence_of_prompts(prompts, limit):
    layer, memo = torch.nn.Linear(8, 4).requires_grad_(False), PromptMemo(limit, Counter())
    with memo.attached([layer]):
        for count, seed in prompts:
            x = padded(count, seed=seed)
            result = layer(x)
            assert torch.allclose(result, F.linear(x, layer.weight, layer.bias), atol=1e-6)
            result.zero_()  # as an attention that works in place might
            assert sum(kept.nbytes for prompt in memo._prompts for kept in prompt.outputs.values()) <= limit
    assert not any((layer._forward_hooks, layer._forward_pre_hooks, memo._prompts, memo._seen, memo._made))


@torch.no_grad()
def test_a_layer_sees_only_the_rows_that_are_new():
    layer, rows, savings = torch.nn.Linear(8, 4), [], Counter()
    with (
        PromptMemo(1 << 20, savings).attached([layer]),
        layer.register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[1])),
    ):
        for count in (5, 5, 7, 5):
            layer(padded(count))
        layer(noise(3, 8))
    assert rows == [6, 1, 8, 1, 8]
    assert savings == {"prompt projections reused": 2}


def test_equal_halves_of_a_batch_run_once():
    layer, sizes, x = torch.nn.Tanh(), [], noise(2, 3)
    with shared_pass(layer, Counter()), layer.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        for batch in (torch.cat([x, x]), torch.cat([x, -x]), x[:1]):
            assert torch.equal(layer(batch), batch.tanh())
    assert sizes == [2, 4, 1]
