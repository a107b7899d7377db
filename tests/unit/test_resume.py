"""The files of saved runs: their limits, their damage, and what they must never hold."""

import json
import shutil
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from places import ROOT

from rocm_ninodes.resume import saving, shelf
from rocm_ninodes.resume.answers import digest, packed, unpacked
from rocm_ninodes.resume.prompts import key_of, saved_form
from rocm_ninodes.resume.replay import Replay
from rocm_ninodes.resume.saving import Saving
from rocm_ninodes.resume.shelf import Record, Shelf
from rocm_ninodes.workflows.building import node

TOKEN = "sk-" + "a1" * 20


def queue(*keys):
    return {key: lambda key=key: {"request": {"prompt": key}} for key in keys}


def stopped_run(folder, *keys, size=10):
    """As a kill leaves it."""
    run = Saving(Shelf(folder), Record(prompt=keys[0]))
    run.add(f"steps{keys[0]}", "5", "1", bytes(size))
    run.save(queue(*keys))
    run._undo.close()
    return run.record


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_an_answer_comes_back_bit_for_bit_and_any_damage_shows(device):
    like = torch.zeros(2, 3, 4, device=device).transpose(0, 2)
    answer = [torch.randn(4, 3, 2).to(device), torch.randn(4, 3, 2).to(device)]
    data = packed(answer)
    back = unpacked(data, like)
    assert all(map(torch.equal, back, answer))
    assert back[0].stride() == like.stride()
    for place in range(len(data)):
        assert unpacked(data[:place], like) is None
        assert unpacked(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :], like) is None
    assert packed([torch.tensor([1.0, torch.nan])]) is None


def test_a_digest_takes_any_tensor_and_tells_each_apart():
    one = torch.tensor(1.0)
    tensors = [one, one.expand(1), one.expand(2), one.bfloat16(), one.bool(), one[None][:0], torch.arange(4.0)[2:]]
    assert len({*map(digest, tensors), digest(torch.arange(4.0)[:2])}) == len(tensors) + 1


def test_a_model_that_differs_by_more_than_rounding_is_not_trusted():
    stored = {}
    answers = SimpleNamespace(read=lambda name: stored.get(name, b""), write=stored.__setitem__, clear=stored.clear)

    def sample(gain):
        replay = Replay(answers, nullcontext)
        x = torch.arange(8.0)
        for _ in range(3):
            [x] = replay.answer(lambda x=x: [gain * x], "model", x)
        return replay.restored, replay.has_differed, x[1].item()

    assert [sample(gain) for gain in (2, 2 + 1e-6, 3, 3)] == [
        (0, False, 8),
        (3, False, 8),
        (0, True, 27),
        (3, False, 27),
    ]


def test_a_guiders_second_model_is_checked_too():
    stored = {}
    answers = SimpleNamespace(read=lambda name: stored.get(name, b""), write=stored.__setitem__, clear=stored.clear)
    x = torch.ones(2)
    for gain in (2, 3):
        replay = Replay(answers, nullcontext)
        replay.answer(lambda: [x], "first", x)
        assert torch.equal(replay.answer(lambda gain=gain: [gain * x], "second", x)[0], gain * x)


def test_no_key_is_saved_and_no_ordinary_value_is_lost():
    prompt = {
        "1": node("Theirs", api_key="none", token=TOKEN[3:], max_tokens="4096", key="background", secret=["2", 0]),
        "2": node("Text", value="hunter2") | {"is_changed": ["old"], "_meta": {"title": "Mine"}},
        "9:3": node("Other", mode="none", text=TOKEN, password="pw", sizes=[1, 2]),
    }
    widgets = [{"id": 1, "values": ["none", TOKEN[3:]]}, {"id": 2, "values": ["hunter2"]}]
    widgets.append({"id": 3, "values": ["none", TOKEN, "pw"]})
    extra = {"extra_pnginfo": {"workflow": {"nodes": widgets}}, "client_id": "me", "their_token": "theirs"}
    before = json.dumps([prompt, extra])
    saved = saved_form(prompt, extra, ["9:3"])
    request = saved["request"]
    assert saved["without_keys"]
    assert request["prompt"] == {
        "1": node("Theirs", api_key="", token="", max_tokens="4096", key="background", secret=["2", 0]),
        "2": node("Text", value="") | {"_meta": {"title": "Mine"}},
        "9:3": node("Other", mode="none", text="", password="", sizes={"__value__": [1, 2]}),
    }
    assert list(request["extra_data"]) == ["extra_pnginfo"]
    values = [each["values"] for each in request["extra_data"]["extra_pnginfo"]["workflow"]["nodes"]]
    assert values == [["", ""], [""], ["none", "", ""]]
    assert key_of(request["prompt"], ["9:3"]) == key_of(prompt, ["9:3"]) != key_of(prompt, ["1"])
    assert json.dumps([prompt, extra]) == before


def test_steps_wait_in_bounded_memory_and_then_in_none(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_WAITING_BYTES", 25)
    run = Saving(Shelf(tmp_path), Record(prompt="a"))
    for step in range(3):
        assert not run.is_full
        run.add("s", "5", str(step), bytes(10))
    assert (run.is_full, names(tmp_path)) == (True, [])
    run.save(queue("a"))
    run.add("t", "6", "0", bytes(10))
    assert (run._waiting, len(list(tmp_path.glob("steps/*/*")))) == ([], 4)
    Shelf(tmp_path).tidy()
    assert (Shelf(tmp_path).stopped(), len(list(tmp_path.glob("steps/*/*")))) == ([], 4)
    run.end(None)
    Shelf(tmp_path).tidy()
    assert names(tmp_path) == []


def test_running_the_same_prompt_by_hand_keeps_the_saved_queue(tmp_path):
    stopped_run(tmp_path, "a", "b", "c")
    stopped_run(tmp_path, "paused")
    again = Saving(Shelf(tmp_path), Record(prompt="a"))
    assert (again.is_resumed, again.record.samplers) == (True, {"stepsa": "5"})
    again.save(queue("a", "b", "paused"))
    again.end(None)
    Shelf(tmp_path).tidy()
    assert [(each.prompt, each.waiting) for each in Shelf(tmp_path).stopped()] == [("paused", []), ("", ["c"])]
    assert [name for name in names(tmp_path) if "runs" not in name] == [
        "prompts/c.json",
        "prompts/paused.json",
        "steps/stepspaused/1",
    ]


def test_a_run_goes_after_seven_days(tmp_path, monkeypatch):
    stopped_run(tmp_path, "a", "b")
    now = time.time()
    for days, is_kept in ((6.9, True), (7.1, False)):
        monkeypatch.setattr(shelf, "time", SimpleNamespace(time=lambda days=days: now + days * 86400))
        Shelf(tmp_path).tidy()
        assert bool(names(tmp_path)) == is_kept


def test_the_oldest_steps_make_room_and_one_run_cannot_pass_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "MOST_BYTES", 100_000)
    for key in "abc":
        stopped_run(tmp_path, key, size=40_000)
    assert sorted(path.name for path in tmp_path.glob("steps/*")) == ["stepsb", "stepsc"]
    assert len(Shelf(tmp_path).stopped()) == 3
    run = Saving(Shelf(tmp_path), Record(prompt="d"))
    run.save(queue("d"))
    for step in range(2):
        run.add("s", "5", str(step), bytes(40_000))
    with pytest.raises(OSError, match="may take only"):
        run.add("s", "5", "2", bytes(40_000))
    run.end("failed")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 100_000


def test_the_last_of_the_disk_is_left_for_the_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "SPARE_BYTES", shutil.disk_usage(tmp_path).total)
    with pytest.raises(OSError, match="the disk has less than"):
        Shelf(tmp_path).write_answer("s", "1", b"data")
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    "damage",
    [b"", b"{", b"[]", b"\xff\xfe\x00", {"format": 2}, {"step": "1"}, {"waiting": ["../a"]}, {"id": "b"}],
    ids=str,
)
def test_a_damaged_record_is_ignored_and_cleared_away(tmp_path, damage):
    path = tmp_path / "runs" / f"{stopped_run(tmp_path, 'a').id}.json"
    is_edit = isinstance(damage, dict)
    path.write_bytes(json.dumps(json.loads(path.read_bytes()) | damage).encode() if is_edit else damage)
    (tmp_path / "prompts" / "a.json").write_bytes(b"" if is_edit else damage)
    assert (Shelf(tmp_path).stopped(), Shelf(tmp_path).read_prompt("a")) == ([], None)
    Shelf(tmp_path).tidy()
    assert names(tmp_path) == []


def test_the_first_format_opens():
    stored = Shelf(ROOT / "tests" / "released" / "stored" / "resume-v1")
    [record] = stored.stopped()
    assert (record.sampler, record.step, record.steps) == ("KSampler", 1, 4)
    assert stored.read_prompt(record.prompt)["request"]["partial_execution_targets"] == ["5"]
    [sampler] = record.samplers
    assert unpacked(stored.read_answer(sampler, "1-a"), torch.empty(2))[0].tolist() == [1.0, 2.0]
