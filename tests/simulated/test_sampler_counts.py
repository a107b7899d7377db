"""What the sampler's races cost at a real model's size. The times are on paper, so these tests guard counts."""

from collections import Counter

import pytest
import simulated_gpu
import torch
from comfy_host import call, error_between, latent, pack, prompt
from counted_decodes import check_counts, figures
from forcing import prefer
from simulated_gpu import GPU, counted
from torch.nn import functional as F

pytestmark = pytest.mark.gpu

linear, routing = pack("rocm_ninodes.operations.linear.forms"), pack("rocm_ninodes.operations.attention.routing")
LinearForms = pack("rocm_ninodes.operations.linear.routing").LinearForms
FusedLinear = pack("rocm_ninodes.operations.linear.fused").FusedLinear
STEPS = {
    "Flux": (
        [(rows, 3072, n, 19) for rows in (4096, 512) for n in (9216, 3072, 12288)]
        + [(4096, 12288, 3072, 19), (512, 12288, 3072, 19), (4608, 3072, 21504, 38), (4608, 15360, 3072, 38)],
        (24, 4608, 57),
    ),
    "WAN 14B": (
        [(18600, 5120, 5120, 240), (512, 5120, 5120, 80), (18600, 5120, 13824, 40), (18600, 13824, 5120, 40)],
        (40, 18600, 40),
    ),
}
"""Of one step: each linear layer's rows, inputs, outputs and count; and the attention's heads, tokens and count."""


@pytest.mark.parametrize("model", STEPS)
def test_all_races_cost_less_than_a_step_and_stay_within_their_memory(model, tmp_path):
    layers, (heads, tokens, attentions) = STEPS[model]
    shapes, store = Counter(), pack("rocm_ninodes.store").Store(tmp_path / "races")
    for _, inputs, outputs, count in layers:
        shapes[outputs, inputs] += count

    def attend(q, k, v, heads, **options):
        return q @ k.mT @ v  # the same arithmetic, which the paper clock knows

    step = races = 0
    tuner = pack("rocm_ninodes.tuning.tuner").Tuner(store, GPU, cautious=True)
    fused = FusedLinear(pack("rocm_ninodes.hardware").describe(GPU), GPU)
    forms, override = LinearForms(tuner, fused, shapes), routing.Router(tuner).override()
    with simulated_gpu.switched(shapes_only=True):
        for rows, inputs, outputs, count in layers:
            x, weight = (torch.empty(n, inputs, device=GPU, dtype=torch.bfloat16) for n in (rows, outputs))
            with counted() as first, forms:
                F.linear(x, weight)
            with counted() as plain:
                F.linear(x, weight)
            step, races = step + count * plain.seconds, races + first.seconds - plain.seconds
            assert first.peak_bytes - plain.peak_bytes <= linear.scratch_bytes(shapes, 2)
        q = torch.empty(1, tokens, heads, 128, device=GPU, dtype=torch.bfloat16).transpose(1, 2)
        with counted() as first:
            override(attend, q, q, q, heads, skip_reshape=True)
        with counted() as plain:
            attend(q, q, q, heads)
    step, races = step + attentions * plain.seconds, races + first.seconds - plain.seconds
    print(model, races / step)
    assert tuner.counts[linear.FUSED] >= sum(rows > 512 for rows, *_ in layers)
    assert 0 < races < step


@pytest.fixture
def inputs(monkeypatch, flux):
    for name, value in {
        "LEAST_WEIGHTS": 1 << 16,
        "FEW_ROWS": 1,
        "COLLISION_BYTES": 256,
    }.items():
        monkeypatch.setattr(linear, name, value)
    return {"model": flux, "positive": prompt(), "negative": prompt(), "latent_image": latent(1, 16, 4, 4), "cfg": 1.0}


def test_where_nothing_wins_a_step_costs_what_stocks_does(inputs, monkeypatch):
    prefer(monkeypatch, pack("rocm_ninodes.tuning.tuner"))
    entered, enter = [], LinearForms.__enter__
    monkeypatch.setattr(LinearForms, "__enter__", lambda mode: entered.append(1) or enter(mode))
    call("NinodesKSampler", **inputs, steps=1)

    def cost(node, steps):
        with counted() as count:
            call(node, **inputs, steps=steps)
        return figures(count)

    (ours, our_more), (stock, stock_more) = (
        [cost(node, n) for n in (2, 3)] for node in ("NinodesKSampler", "KSampler")
    )
    added = {name: getattr(our_more, name) - getattr(ours, name) for name in ("operators", "moved", "flops")}
    added = {name: each - getattr(stock_more, name) + getattr(stock, name) for name, each in added.items()}
    assert added["operators"] <= 6  # the watch for NaN. A real model's step has thousands
    assert added["moved"] <= 0.01 * (stock_more.moved - stock.moved)
    assert (added["flops"], len(entered)) == (0, 3)
    check_counts("a tiny Flux, 3 steps", our_more)


@pytest.mark.parametrize("form", ["plain linear", "padded weight"])
def test_each_form_under_the_other_library_gives_stocks_latent(inputs, monkeypatch, form):
    prefer(monkeypatch, pack("rocm_ninodes.tuning.tuner"), f"{form}+hipblaslt")
    expected, library = call("KSampler", **inputs, steps=1), torch.backends.cuda.preferred_blas_library()
    with counted() as count:
        result = call("NinodesKSampler", **inputs, steps=1)
    assert error_between(result, expected) < 2 * torch.finfo(torch.bfloat16).eps
    assert list(pack("nodes.run.running").RECENT[-1].choices) == [f"{form}+hipblaslt"]
    assert ("cublaslt" in count.libraries, torch.backends.cuda.preferred_blas_library()) == (True, library)
