import math
import random
from dataclasses import replace

import pytest
import torch

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.hardware import Hardware
from rocm_ninodes.sampling.weight_cache import (
    VARIABLE,
    Entry,
    Format,
    Payoff,
    WeightCache,
    cap,
    headroom,
    most_saving,
    spare,
)
from rocm_ninodes.sampling.weight_check import are_equal, checksum

FORMATS = [Format("fp8"), Format("nvfp4"), Format("Q8_0"), Format("Q4_K"), Format("Q6_K"), Format("Q8_0", 1)]
CHIP = Hardware("cuda", "a chip", "gfx1151", True, 100, 90, 120, 60)


@pytest.mark.parametrize("seed", range(20))
def test_no_layer_is_left_out_for_one_that_saves_less_for_each_byte(seed):
    draw = random.Random(seed)
    layers = {str(n): (draw.choice(FORMATS), draw.randint(1, 50)) for n in range(30)}
    chosen = most_saving(layers, room := draw.randint(-10, 900))
    assert sum(chosen.values()) <= max(0, room)
    for name in layers.keys() - chosen.keys():
        found, size = layers[name]
        assert size + sum(taken for other, taken in chosen.items() if layers[other][0].traffic >= found.traffic) > room


def test_an_earlier_models_weights_go_first_and_then_those_that_save_the_least():
    cache = WeightCache()
    for model, name, found in [(1, "a", FORMATS[5]), (2, "b", FORMATS[3]), (2, "c", FORMATS[0]), (2, "d", FORMATS[5])]:
        cache.entries[model, name] = Entry(torch.empty(0), None, found, 10, None, (), [])
    cache.latest_model = 2
    assert (cache.evict(0), cache.evict(11), [name for _, name in cache.entries]) == (0, 20, ["b", "d"])
    cache.drop(2, but={"d"})
    assert (cache.held(1), cache.held(2), cache.evict(math.inf), cache.held()) == (0, 10, 10, 0)


def test_a_fifth_of_each_pool_stays_free_and_the_budgets_variable_counts(monkeypatch):
    assert headroom(CHIP) == pytest.approx(60 - 24)
    assert headroom(replace(CHIP, shares_host_memory=False, device_free=120)) == pytest.approx(80)
    assert spare(CHIP, 5) == pytest.approx(41)
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", repr(16 / 2**30))
    assert spare(CHIP, 5) == 16


def test_the_cap():
    assert [cap({VARIABLE: text}) for text in ("", " 0 ", "1.5")] == [math.inf, 0, 3 << 29]
    with pytest.raises(NinodesError, match=VARIABLE):
        cap({VARIABLE: "-1"})


@pytest.mark.parametrize(
    ("found", "tokens", "coverage", "is_enough"),
    [
        (Format("fp8"), 1, 1, True),
        (Format("fp8"), 1024, 1, True),
        (Format("fp8"), 1024, 0.1, False),
        (Format("fp8"), 33600, 1, False),
        (Format("Q4_K", 1), 4096, 1, True),
        (Format("Q4_K", 1), 33600, 1, False),
    ],
)
def test_keeping_pays_for_few_tokens_and_not_for_a_long_clip(found, tokens, coverage, is_enough):
    whole, none = Payoff(coverage, False), Payoff(coverage, False)
    whole.note(found, 5120, 5120, tokens, tokens, fits=True)
    none.note(found, 5120, 5120, tokens, tokens, fits=False)
    assert (whole.is_enough, none.is_enough, none.could_be_enough) == (is_enough, False, is_enough)


@pytest.mark.parametrize("seed", range(20))
def test_a_checksum_notices_one_byte_and_rows_or_columns_that_change_places(seed, device):
    draw = random.Random(seed)
    rows, columns, offset = draw.choice([8, 33, 256]), draw.choice([7, 64, 1024]), draw.choice([0, 0, 3])
    stored = torch.randint(256, (offset + rows * columns,), dtype=torch.uint8)[offset:].view(rows, columns).to(device)
    before = checksum([stored])
    assert are_equal(before, checksum([stored]))
    original = stored.clone()
    one_bit = original.clone()
    one_bit[draw.randrange(rows), draw.randrange(columns)] ^= 1 << draw.randrange(8)
    for changed in (one_bit, original.flip(0), original.roll(columns // 2, 1), original ^ 128):
        stored.copy_(changed)
        assert not are_equal(before, checksum([stored]))
    assert not are_equal(before, checksum([original, original]))
