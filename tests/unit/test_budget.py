"""A race runs only where it can pay, and serves work that is alike."""

import pytest
import torch
from torch import nn

from rocm_ninodes.device.tuning_time import as_tuning, tuning_seconds
from rocm_ninodes.operations.context import Context, Tiling
from rocm_ninodes.operations.convolution.choice import choose_convolution
from rocm_ninodes.operations.convolution.description import Conv
from rocm_ninodes.operations.convolution.routing import Convolutions
from rocm_ninodes.store import Store
from rocm_ninodes.tuning.candidates import Candidate
from rocm_ninodes.tuning.tuner import Race, Tuner

CPU = torch.device("cpu")


@pytest.fixture
def store(tmp_path):
    with torch.inference_mode():
        yield Store(tmp_path / "races")


def context(store, whole_work=0.0):
    return Context(CPU, torch.float32, Tiling(768, 1 << 22, 1 << 22), store=store, whole_work=whole_work)


def layers_raced(store):
    return sorted(key.split()[1] for key, _ in store.items() if key.startswith("conv"))


def test_a_small_run_races_one_narrow_layer_for_all_and_a_large_ones_result_then_serves_it(store):
    def choose(inputs, outputs, whole_work):
        conv = Conv(torch.randn(outputs, inputs, 1, 3, 3) / 50, torch.zeros(outputs))
        return choose_convolution(context(store, whole_work), conv, 64 * 64).name

    for shape in ((192, 160), (160, 128), (192, 192)):
        choose(*shape, whole_work=1e10)
    assert layers_raced(store) == ["128x128x1"]
    choose(192, 160, whole_work=1e14)
    assert layers_raced(store) == ["128x128x1", "192x160x1"]
    key, times = next(item for item in store.items() if "192x160" in item[0])
    store.put(key, times | {"direct": [0, 0]})
    assert choose(192, 160, whole_work=1e10) == "direct"


@pytest.mark.parametrize(("layers", "races"), [(1, 0), (400, 1)])
def test_a_layer_races_against_torch_only_among_many_and_once_for_like_sizes(store, layers, races):
    with torch.device("meta"):
        model = nn.ModuleList(nn.Conv2d(96, 96, 3) for _ in range(layers))
    layer = nn.Conv2d(96, 96, 3, padding=1)
    for edge in (50, 56, 64):
        with Convolutions(Tuner(store, CPU, cautious=True), lambda dtype: context(store), model):
            layer(torch.randn(1, 96, edge, edge))
    assert len({key.partition("against torch")[2] for key, _ in store.items() if "against torch" in key}) == races
    assert races or not store.items()


def test_a_brief_race_runs_each_candidate_twice(store):
    runs = []
    field = [Candidate(name, name, "a") for name in "ab"]
    race = Race("key", lambda name: lambda: runs.append(name) or torch.ones(1), 1, brief=True)
    Tuner(store, CPU, cautious=True).choose("work", field, [], race)
    assert runs == list("aabb")


def test_tuning_within_tuning_counts_once(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([0, 1, 3, 7]).__next__)
    before = tuning_seconds()
    with as_tuning(), as_tuning():
        pass
    monkeypatch.undo()
    assert tuning_seconds() - before == pytest.approx(7)
