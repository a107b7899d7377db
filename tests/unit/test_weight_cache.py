import math
import random
from dataclasses import replace

import pytest
import torch

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.hardware import Hardware
from rocm_ninodes.sampling.weight_cache import VARIABLE, Entry, Format, WeightCache, cap, headroom, most_saving, spare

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
        cache.entries[model, name] = Entry(torch.empty(0), None, found, 10, None, ())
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
