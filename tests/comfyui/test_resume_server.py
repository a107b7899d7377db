"""Resuming on a real server: after real kills, after Cancel and after an error."""

import json
import os
import random
import shutil
import time

import numpy as np
import pytest
from comfy_host import on_one_host
from PIL import Image
from places import MODELS
from saved_runs import RESUME, cancel_at_the_gate, doomed_server, files, saved, slow_clip
from switch_server import OFF, SWITCH, changed, pixels, run, wait_until

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node


@pytest.fixture
def server(server):
    server.call(SWITCH, {"resume_after": 0})
    yield server
    server.call(SWITCH, OFF)
    for each in saved(server):
        server.call(f"{RESUME}/{each['id']}/discard", {})


@pytest.fixture
def gate(tmp_path):
    (path := tmp_path / "gate").touch()
    yield path
    path.unlink(missing_ok=True)


def unbroken(server, workflow):
    """The same work, past ComfyUI's cache and any saved steps."""
    return pixels(server.run(changed(workflow, "slow", seconds=0.0, gate="none")))


def resumed(server, record, **body):
    answer = server.call(f"{RESUME}/{record['id']}", body)
    entries = [server.wait(job) | server.call(f"/rocm-ninodes/report/{job}") for job in answer["prompt_ids"]]
    return entries, answer["problems"]


def pytest_generate_tests(metafunc):
    if "kill" in metafunc.fixturenames:
        metafunc.parametrize("kill", range(metafunc.config.getoption("--kills")))


def test_a_kill_at_any_moment_loses_neither_the_run_nor_the_queue(server, gate, kill):
    first = slow_clip(seconds=0.05, steps=10)
    first = changed(first, "6", samples=["second", 0]) | {
        "second": node("TheirSampler", model=["slow", 0], positive=["3", 0], latent_image=["5", 0], steps=4),
        "wait": node("TheirGate", images=["6", 0], gate=str(gate)),
    }
    workflows = [changed(first, "8", images=["wait", 0]), slow_clip(), slow_clip()]
    with doomed_server(server) as doomed:
        extra = {"api_key_comfy_org": "the-key", "auth_token_comfy_org": "the-token", "theirs": "their-token"}
        for workflow in workflows:
            doomed.call("/prompt", {"prompt": workflow, "extra_data": extra})
        wait_until(lambda: sum(path.parent.name == "prompts" and path.suffix == ".json" for path in files(server)) == 3)
        assert saved(server) == []  # it is another server's, and still running
        time.sleep(random.Random(kill).uniform(0, 1.8))
    gate.unlink()
    [record] = saved(server)
    assert (record["ending"], record["has_prompt"], record["waiting"]) == ("interrupted", True, 2)
    assert server.call("/queue") == {"queue_running": [], "queue_pending": []}
    for path in files(server):
        assert not any(secret.encode() in path.read_bytes() for secret in extra.values())
        assert (
            os.name == "nt" or not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 or path.suffix == ".part"
        )
    answers = [path for path in files(server) if path.parent.parent.name == "steps"]
    entries, problems = resumed(server, record)
    assert not problems
    assert len(answers) < 2 or "restored from a saved run" in entries[0]["notice"]
    assert entries[0]["notice"].startswith("The picture is exact")
    assert saved(server) == files(server) == []
    for entry, workflow in zip(entries, workflows, strict=True):
        assert np.array_equal(pixels(entry), unbroken(server, workflow))


def test_cancel_is_a_pause_and_the_picture_keeps_its_metadata(server, gate):
    workflow = slow_clip(gate)
    cancel_at_the_gate(server, workflow, extra_data={"extra_pnginfo": {"workflow": {"id": "mine"}}})
    [record] = saved(server)
    expected = {"ending": "cancelled", "workflow": "mine", "sampler": "KSampler", "step": 2, "steps": 6, "waiting": 0}
    assert record.items() >= expected.items()
    gate.unlink()
    [entry], _ = resumed(server, record, client_id="someone")
    assert '"KSampler": Steps 1 to 3 were restored from a saved run.' in entry["notice"]
    assert "Steps 1 to 3 were restored" in entry["text"]
    assert entry["prompt"][3]["client_id"] == "someone"
    with Image.open(server.folder / "output" / entry["outputs"]["7"]["images"][0]["filename"]) as picture:
        assert json.loads(picture.text["workflow"]) == {"id": "mine"}
        assert json.loads(picture.text["prompt"]) == workflow
    assert saved(server) == files(server) == []
    assert np.array_equal(pixels(entry), unbroken(server, workflow))


@on_one_host
def test_after_an_error_in_the_decode_a_mended_workflow_samples_no_more(server):
    workflow = slow_clip()
    failing = changed(workflow, "8", images=["wait", 0]) | {"wait": node("TheirWait", images=["6", 0], seconds=-1.0)}
    run(server, failing)
    [record] = saved(server)
    assert (record["ending"], record["step"], record["steps"]) == ("failed", 6, 6)
    other = run(server, slow_clip())  # it also takes the sampler's result out of ComfyUI's cache
    assert "restored" not in other["text"]
    entry = run(server, workflow)
    assert "Steps 1 to 6 were restored" in entry["text"]
    assert np.array_equal(pixels(entry), unbroken(server, workflow))
    assert server.call(f"{RESUME}/{record['id']}/discard", {}) == {}
    assert files(server) == []
    for path in (record["id"], f"{record['id']}/discard"):
        with pytest.raises(NinodesError, match="No saved run has this id"):
            server.call(f"{RESUME}/{path}", {})
    with pytest.raises(NinodesError, match="as a text"):
        server.call(f"{RESUME}/any", {"client_id": 1})


@on_one_host
def test_a_file_that_was_replaced_starts_afresh_and_one_that_is_gone_is_named(server, gate):
    (folder := server.folder / "models" / "diffusion_models").mkdir(parents=True, exist_ok=True)
    source = MODELS / "diffusion_models" / "seeded_wan.safetensors"
    shutil.copy2(source, folder / "mine.safetensors")
    cancel_at_the_gate(server, changed(slow_clip(gate), "1", unet_name="mine.safetensors"))
    gate.unlink()
    (folder / "mine.safetensors").unlink()
    [record] = saved(server)
    with pytest.raises(NinodesError, match=r"ComfyUI refuses a saved prompt.*mine\.safetensors"):
        resumed(server, record)
    shutil.copy2(source, folder / "mine.safetensors")
    [entry], _ = resumed(server, record)
    (folder / "mine.safetensors").unlink()
    assert "The sampler started again, because a model, a file, a setting or ComfyUI has changed" in entry["notice"]


@on_one_host
def test_a_run_that_is_resumed_with_the_switch_off_is_queued_once_and_then_forgotten(server, gate):
    workflow = changed(slow_clip(gate), "3", api_key="a-private-key")
    cancel_at_the_gate(server, workflow)
    assert not any(b"a-private-key" in path.read_bytes() for path in files(server))
    server.call(SWITCH, OFF)
    [record] = saved(server)
    assert "A node held a key" in server.call(f"{RESUME}/{record['id']}", {})["problems"][0]
    assert saved(server) == []
    with pytest.raises(NinodesError, match="in the queue already"):
        resumed(server, record)
    gate.unlink()
    wait_until(lambda: not files(server))


@on_one_host
@pytest.mark.parametrize("setting", [{"resume_after": 60}, {"resume": False}, {"on": False}], ids=str)
def test_a_short_run_or_one_with_saving_off_leaves_nothing(server, setting):
    server.call(SWITCH, setting)
    failing = changed(slow_clip(), "8", images=["wait", 0]) | {"wait": node("TheirWait", images=["6", 0], seconds=-1.0)}
    assert "execution_error" in run(server, failing)["events"]
    assert saved(server) == files(server) == []


@on_one_host
def test_our_sampler_is_saved_without_the_switch_with_the_steps_before_it_was_due(server, gate):
    server.call(SWITCH, {"on": False, "resume_after": 1})
    workflow = slow_clip(gate)
    workflow["5"] = workflow["5"] | {"class_type": "NinodesKSampler"}
    cancel_at_the_gate(server, workflow)
    gate.unlink()
    assert "Steps 1 to 3 were restored" in run(server, workflow)["text"]
    assert saved(server) == files(server) == []
