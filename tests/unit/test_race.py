"""The one race, and the store of its results."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain_vaes import CPU, noise

from rocm_ninodes.records.journal import journal
from rocm_ninodes.store import Store
from rocm_ninodes.tuning.candidates import Candidate, in_each_tiling
from rocm_ninodes.tuning.race import NOISE, clear_winner
from rocm_ninodes.tuning.tuner import Race, Tuner


def fastest(store, entrants, samples=1, key="key"):
    field = [Candidate(name, prepare, next(iter(entrants))) for name, prepare in entrants.items()]
    return Tuner(store, CPU).choose("work", field, [], Race(key, lambda prepare: prepare(), samples)).name


def entrant(result, work=0, fails=False):
    def run():
        if fails:
            raise RuntimeError("no such kernel")
        sum(range(work))
        return result

    return lambda: run


def test_a_wrong_or_failing_entrant_never_wins(tmp_path, caplog):
    entrants = {
        "slow": entrant(noise(4), 10**6),
        "wrong": entrant(noise(4) * 1.01),
        "broken": entrant(None, fails=True),
    }
    assert fastest(Store(tmp_path / "a"), entrants, 9) == "slow"
    assert "will not use wrong" in caplog.text
    assert "no such kernel" in caplog.text


def test_stored_times_choose_by_size_without_racing(tmp_path):
    Store(tmp_path / "a").put("key", {"plain": [0, 2], "prepared": [10, 1]})
    entrants = dict.fromkeys(["plain", "prepared"], entrant(None, fails=True))
    assert [fastest(Store(tmp_path / "a"), entrants, n) for n in (5, 50)] == ["plain", "prepared"]


def test_a_sample_of_nan_decides_nothing(tmp_path):
    store = Store(tmp_path / "a")
    assert fastest(store, dict.fromkeys("ab", entrant(torch.tensor(torch.nan)))) == "a"
    assert store.get("key") is None


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"format": 9, "entries": {}}', '{"format": 1, "entries": {"key": {"a": 3}}}', "[" * 200_000],
    ids=lambda text: text[:20],
)
def test_a_damaged_store_is_raced_again(tmp_path, content):
    (tmp_path / "a").write_text(content)
    assert fastest(Store(tmp_path / "a"), {"a": entrant(noise(2)), "b": entrant(-noise(2))}) == "a"
    assert len(Store(tmp_path / "a").get("key")["a"]) == 2


@pytest.mark.parametrize("read_since", [False, True])
def test_deleting_the_cache_folder_under_a_running_process_races_again(tmp_path, read_since):
    store = Store(tmp_path / "cache" / "choices.json")
    store.put("key", {"a": [0, 9], "b": [0, 1]})
    entrants = {"a": entrant(noise(2)), "b": entrant(None, fails=True)}
    assert not read_since or fastest(store, entrants) == "b"
    shutil.rmtree(tmp_path / "cache")
    assert fastest(store, entrants) == "a"
    assert Store(store.path).get("key")["b"] is None


def test_an_unwritable_store_warns_once_and_still_remembers(tmp_path, caplog):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "choices.json")
    store.put("a", 1), store.put("b", 2)
    assert (store.get("a"), len(caplog.records)) == (1, 1)


@pytest.mark.parametrize(
    ("copy", "seconds", "spread", "winner"),
    [(0, 0.9, 0, "new"), (0, 0.98, 0, "old"), (0, 0.9, 0.08, "old"), (0.3, 0.9, 0, "old"), (0, None, 0, "old")],
    ids=["clear", "too little", "within the noise", "the copy counts", "failed"],
)
def test_a_winner_must_beat_the_noise(copy, seconds, spread, winner):
    times = {"old": [0, 1], "new": seconds and [copy, seconds], NOISE: {"new": spread}}
    with journal() as outer, journal() as inner:
        assert clear_winner("key", ["old", "new"], times, 2) == winner
    assert outer == inner
    assert inner[0]["result"] == winner


def test_a_second_comfyui_takes_the_firsts_results_even_from_during_its_own_race(tmp_path):
    first, second, theirs = Store(tmp_path / "races"), Store(tmp_path / "races"), {"a": [0, 9], "b": [0, 1]}
    first.put("early", theirs)
    assert fastest(second, {"a": None, "b": None}, key="early") == "b"

    def racing():
        first.put("late", theirs)
        return lambda: torch.ones(1)

    assert fastest(second, {"a": racing, "b": racing}, key="late") == "b"
    assert dict(Store(tmp_path / "races").items()) == {"early": theirs, "late": theirs}


def test_a_choice_says_why_each_other_candidate_stood_aside(tmp_path):
    right = noise(64)
    plain = Candidate("plain", right, "plain")
    field = [
        dataclasses.replace(plain, name="absent", objection=lambda size: f"it dislikes {size}"),
        dataclasses.replace(plain, name="rough", run=right.half().float()),
        dataclasses.replace(plain, name="coarse", run=right.half().float(), coarse=True),
        plain,
    ]
    store, race = Store(tmp_path / "store"), Race("key", lambda run: lambda: run, 1)
    Tuner(store, CPU).choose("work", field, [7], race)
    store.put("key", {**store.get("key"), "plain": [9, 9]})
    tuner = Tuner(store, CPU)
    assert tuner.choose("work", field, [7], race).name == "coarse"
    assert tuner.aside["work"] == {
        "absent": "it dislikes 7",
        "rough": "it failed its check",
        "plain": "it lost the race",
    }
    asked = [tuner.choose("work", field, [7], None, wanted).name for wanted in (None, "rough", "absent")]
    assert asked == ["plain", "rough", "plain"]


def test_tile_settings_race_and_count_under_one_name(tmp_path):
    field = [Candidate("plain", None, "plain"), *in_each_tiling(3, lambda rank: Candidate("fused", rank, "plain"))]
    store = Store(tmp_path / "a")
    store.put("key", {"plain": [0, 9], "fused": [0, 3], "fused+tiles2": [0, 4], "fused+tiles3": [0, 1]})
    tuner = Tuner(store, CPU, cautious=True)
    assert tuner.choose("work", field, [], Race("key", print, 2)).run == 2
    assert tuner.counts == {"fused": 1}


@pytest.mark.parametrize("noise_entry", [None, [], {"a": None}, {"a": "0"}, {"a": -1}])
def test_a_stored_race_with_damaged_noise_is_run_again(tmp_path, noise_entry):
    (store := Store(tmp_path / "a")).put("key", {"a": [0, 1], "b": [0, 2], NOISE: noise_entry})
    field = [Candidate(name, entrant(noise(4)), "a") for name in "ab"]
    Tuner(store, CPU, cautious=True).choose("work", field, [], Race("key", lambda prepare: prepare(), 1))
    assert store.get("key")[NOISE].keys() == {"a", "b"}


def test_two_writers_at_once_lose_nothing(tmp_path):
    def write(name):
        store = Store(tmp_path / "races.json")
        for index in range(100):
            store.put(f"{name}{index}", index)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    assert len(Store(tmp_path / "races.json").items()) == 200
