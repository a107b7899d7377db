"""The switch and its forecast steps, on a real server."""

import json
import random
import re
import time
from collections import Counter

import numpy as np
import pytest
import torch
from comfy_host import BASE, call, on_one_host, pack
from counting import python_calls
from PIL import Image
from switch_server import CLIP, OFF, SAVER, SWITCH, changed, meddle, messages, pixels, run, wait_until

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node

CUSTOM = {
    **CLIP,
    "noise": node("RandomNoise", noise_seed=3),
    "guider": node("BasicGuider", model=["1", 0], conditioning=["3", 0]),
    "euler": node("KSamplerSelect", sampler_name="euler"),
    "sigmas": node("BasicScheduler", model=["1", 0], scheduler="simple", steps=2, denoise=1.0),
    "5": node(
        "SamplerCustomAdvanced",
        **{name: [name, 0] for name in ("noise", "guider", "sigmas")},
        sampler=["euler", 0],
        latent_image=["4", 0],
    ),
}
THEIRS = {"model": ["1", 0], "positive": ["3", 0], "latent_image": ["4", 0], "steps": 2}
LONG = changed(CLIP, "5", steps=10) | SAVER


def saved(server, entry):
    return Image.open(server.folder / "output" / entry["outputs"]["7"]["images"][-1]["filename"])


def in_stock(server, workflow):
    server.call(SWITCH, OFF)
    return run(server, workflow)


@pytest.mark.parametrize("workflow", [CLIP | SAVER, CUSTOM | SAVER], ids=["KSampler", "custom sampler"])
def test_on_gives_stocks_picture_and_everyone_sees_the_prompt_as_it_was_queued(server, workflow):
    before, extra = in_stock(server, workflow), {"extra_pnginfo": {"workflow": {"nodes": []}}}
    declared = server.call("/object_info/KSampler")
    server.call(SWITCH, {"on": True})
    ours = run(server, workflow, extra_data=extra)
    assert all(f"Ninodes{workflow[key]['class_type']}: " in ours["log"] for key in "1256")
    assert ours["notice"].startswith("The picture is exact.")
    assert "Decoded 1 clip of 5 frames at 48x32 pixels" in ours["text"]
    texts = {name: json.loads(text) for name, text in saved(server, ours).info.items()}
    assert texts == {"prompt": workflow, **extra["extra_pnginfo"]}
    assert ours["prompt"][2] == ours["outputs"]["8"]["prompt"][0] == workflow
    assert ours["prompt"][3].keys() - before["prompt"][3].keys() == extra.keys()
    assert server.call("/object_info/KSampler") == declared
    assert 0 < np.abs(pixels(ours) - pixels(before)).max() < 1e-3 < pixels(ours).std()
    after = in_stock(server, workflow)
    assert (np.array_equal(pixels(after), pixels(before)), "Ninodes" in after["log"], meddle(server)) == (
        True,
        False,
        [],
    )


def test_an_api_client_hears_what_it_hears_from_stock(server):
    def heard(seed):
        wait_until(lambda: not server.call("/queue")["queue_running"])  # or ComfyUI repeats the last prompt's node
        kinds = [(each["type"], each["data"].get("node")) for each in messages(server, changed(CLIP, "5", seed=seed))]
        # The last message of a prompt comes after its success, so it may be heard with the next.
        return Counter(kind for kind in kinds if kind[0] != "progress_state" and kind != ("executing", None))

    heard(100)
    ours = heard(101)
    server.call(SWITCH, OFF), heard(102)
    assert ours == heard(103)


def test_a_new_node_of_another_pack_runs_alone_and_a_partial_run_is_reported_as_such(server):
    workflow = {**changed(CLIP, "5", seed=11), "9": node("SaveLatent", samples=["5", 0], filename_prefix="latent")}
    partial = run(server, workflow, partial_execution_targets=["9"])
    assert partial["notice"].startswith("Only a part of the workflow ran. No picture was made")
    assert "KSampler: kept by ComfyUI" in run(server, workflow)["text"]
    more = run(server, workflow | SAVER)
    assert set(more["events"]["execution_cached"]["nodes"]) == set(workflow)
    assert re.match("The picture is exact. .*No ROCm node ran again", more["notice"])


@pytest.mark.parametrize(
    "change",
    [{"5": node("TheirSampler", **THEIRS)}, {"5": node("TheirCaller", **THEIRS)}, {"1": node("TheirLoader")}],
    ids=["their sampler", "their call of stock's node", "their loader"],
)
def test_it_reaches_any_sampler_and_any_loaders_model(server, change):
    ours = run(server, CLIP | SAVER | change)
    assert (ours["text"].count("Sampled 2 steps"), "prompt projections reused" in ours["log"]) == (1, True)
    assert np.abs(pixels(ours) - pixels(in_stock(server, CLIP | SAVER | change))).max() < 1e-3


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_packs_change_to_a_stock_node_counts_and_outlasts_the_switch(server, when):
    workflows = [changed(CLIP, "5", seed=30 + (when == "after")) | SAVER | {"9": node("TheirPrompt", text="")}] * 2
    plain = pixels(in_stock(server, workflows[0]))
    server.call(SWITCH, {"on": when == "after"}), meddle(server, "wrap")
    try:
        server.call(SWITCH, {"on": True})
        ours = run(server, workflows[0])
        assert "exact WAN" in ours["log"]
        for entry in (ours, in_stock(server, workflows[1])):
            assert np.abs(1 - pixels(entry) - plain).max() < 1e-3
    finally:
        meddle(server, "unwrap")


def test_a_queued_prompt_keeps_its_setting(server):
    blocking = server.submit(changed(CLIP, "5", steps=9999))
    jobs = []
    for on in (True, False, True):
        server.call(SWITCH, {"on": on})
        jobs.append(server.submit(changed(CLIP, "5", seed=40)))
    server.call(SWITCH, OFF), server.call("/interrupt", {"prompt_id": blocking})
    while server.call("/queue")["queue_pending"][2:]:
        server.call("/interrupt", {"prompt_id": blocking}), time.sleep(0.05)
    notices = [server.wait(job) and server.call(f"/rocm-ninodes/report/{job}")["notice"] for job in jobs]
    assert [notice.startswith("The picture is exact") for notice in notices] == [True, False, True]


def test_an_error_is_on_the_users_node(server):
    entry = run(server, {**CLIP, "5": node("EmptyLatentImage", width=32, height=32, batch_size=1)})
    failure = entry["events"]["execution_error"]
    assert (failure["node_id"], failure["node_type"]) == ("6", "VAEDecode")
    assert entry["notice"] == f'"VAE Decode" failed: {failure["exception_message"].strip()}'
    assert entry["text"].startswith(entry["notice"])


def test_the_precision_reaches_the_vae_alone_is_remembered_and_its_advice_points_to_settings(server):
    server.call(SWITCH, {"precision": "mixed"})
    stored = json.loads((server.folder / "user" / "__rocm_ninodes" / "switch.json").read_bytes())
    assert stored == {"format": 3, **OFF, "on": True, "precision": "mixed"}
    entry = run(server, CLIP)
    assert entry["notice"].startswith('The picture is nearly exact, because of "VAE Decode".')
    assert "(its precision is in Settings, under ROCm Ninodes): Set precision to fp32." in entry["text"]


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("saver", ["VAESave", "CheckpointSave"])
def test_a_saved_vae_or_checkpoint_is_stocks(gfx1151, monkeypatch, precision, saver):
    import comfy.sd

    monkeypatch.setattr(pack("nodes.switch.dispatch").management, "vae_dtype", lambda *given: torch.bfloat16)
    setting, inputs = pack("nodes.setting").Setting(True, precision), {"ckpt_name": "seeded_flux.safetensors"}
    stock, ours = (
        call("CheckpointLoaderSimple", **inputs),
        pack("nodes.switch.dispatch").run("CheckpointLoaderSimple", setting, None, inputs),
    )
    assert (ours[2].vae_dtype, ours[2].ninodes_settings[0], ours[0].model_dtype()) == (
        torch.float32,
        precision,
        stock[0].model_dtype(),
    )
    for name, (model, _, vae) in (("stock", stock), ("ours", ours)):
        if saver == "VAESave":
            comfy.utils.save_torch_file(vae.get_sd(), str(BASE / name))
        else:
            comfy.sd.save_checkpoint(str(BASE / name), model, vae=vae)
    assert (BASE / "ours").read_bytes() == (BASE / "stock").read_bytes()


@pytest.mark.parametrize("on", [True, False])
@pytest.mark.parametrize(
    "sampler", [LONG["5"], node("TheirSampler", **THEIRS | {"steps": 10})], ids=["stock", "theirs"]
)
def test_forecast_steps_reach_every_sampler_are_recorded_and_go_with_their_setting(server, on, sampler):
    workflow = LONG | {"5": sampler}
    server.call(SWITCH, {"on": on, "forecast": True})
    for entry in (
        first := run(server, workflow),
        again := run(server, changed(workflow, "7", filename_prefix="again")),
    ):
        assert entry["notice"].startswith("The picture is approximate, because of the setting for forecast steps.")
        assert json.loads(saved(server, entry).info["rocm_ninodes_forecast"]) == {"format": 1, "speed": 2.0}
    assert "The model ran on 5 of 10 steps" in again["text"]
    server.call(SWITCH, {"forecast": False})
    exact = run(server, workflow, extra_data=again["prompt"][3])
    assert ("approximate" in exact["text"], "rocm_ninodes_forecast" in saved(server, exact).info) == (False, False)
    assert np.abs(pixels(exact) - pixels(first)).max() > 1e-3


def test_forecast_steps_stand_aside_as_the_node_does_and_yield_to_one(server):
    server.call(SWITCH, {"forecast": True, "speed": 3})
    aside = run(server, changed(LONG, "5", sampler_name="euler_ancestral"))
    assert "Forecast steps (approximate) are on, but no step was forecast." in aside["notice"]
    assert re.match("The picture is exact.*It did nothing, because .*adds fresh noise.*Use euler", aside["notice"])
    assert re.search("Next steps:\n  1. Forecast steps, in Settings.*Use euler", aside["text"])
    assert json.loads(saved(server, aside).info["rocm_ninodes_forecast"])["speed"] == 3, "it says what was set"
    placed = changed(LONG, "5", model=["f", 0]) | {"f": node("NinodesForecastSteps", model=["1", 0], speed=1.0)}
    assert "all 10 steps ran, because speed is 1" in run(server, placed)["log"]


@on_one_host
def test_200_mixed_prompts_toggles_and_cancels(server):
    small = changed(changed(CLIP, "4", width=16, height=16, length=1), "5", steps=4, cfg=1.0) | SAVER
    del small["7"]
    stock = [pixels(in_stock(server, changed(small, "5", seed=seed))) for seed in range(3)]
    wrong, draw, jobs = (
        {**small, "5": node("EmptyLatentImage", width=32, height=32, batch_size=1)},
        random.Random(0),
        [],
    )
    setting = dict(OFF)
    for index in range(200):
        if draw.random() < 0.15:
            setting = server.call(SWITCH, {"on": draw.random() < 0.6, "forecast": draw.random() < 0.25})
        seed = draw.randrange(3)
        workflow = wrong if index % 13 == 0 else changed(changed(small, "5", seed=seed), "8", uncached=index)
        jobs.append((server.submit(workflow), workflow, seed, setting))
        if index % 17 == 0:
            server.call("/interrupt", {})
        if index % 10 == 0:
            server.wait(jobs[-1][0])
    server.call(SWITCH, OFF)
    judged = Counter()
    for job, workflow, seed, setting in jobs:
        entry = server.wait(job)
        assert entry["prompt"][2] == workflow
        if "execution_interrupted" not in entry["events"]:
            assert entry["status"]["completed"] == (workflow is not wrong)
        if entry["status"]["completed"]:
            apart = np.abs(pixels(entry) - stock[seed]).max()
            assert apart > 1e-3 if setting["forecast"] else 0 < apart < 1e-3 if setting["on"] else apart == 0
            judged[setting["on"], setting["forecast"]] += 1
    assert (len(judged), judged.total() > 150, meddle(server)) == (4, True, [])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(
            ("switch", each)
            for each in (
                [],
                {"on": "yes"},
                {"precision": "bf16"},
                {"precision": []},
                {"path": 1},
                {"speed": 9},
                {"speed": "2"},
            )
        ),
        *(("convert", each) for each in ({}, {"workflow": {"nodes": [3]}}, {"workflow": {"nodes": []}, "only": 1})),
        *(("compare", {"prompt": prompt, "timed": 1}) for prompt in ({}, {"1": 3}, {"1": node("Missing")})),
        ("compare", {"prompt": CLIP, "timed": 99}),
        ("compare", {"prompt": {key: CLIP[key] for key in "12345"}, "timed": 1}),
        ("compare/none", None),
        ("report/none", None),
    ],
)
def test_a_route_refuses_bad_input_with_a_sentence(server, path, body):
    with pytest.raises(NinodesError, match=r'refused the request: \{"error": "[A-Z].*\."\}'):
        server.call(f"/rocm-ninodes/{path}", body)
    assert server.call(SWITCH)["on"]


def test_the_earlier_packs_monitor_is_left_out(server):
    monitor = {"m": node("ROCMVAEPerformanceMonitor", vae=["2", 0]), "s": node("PreviewAny", source=["m", 0])}
    assert run(server, CLIP | monitor)["prompt"][2].keys() == CLIP.keys()


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("", "1", {"on": True}),
        ("_PRECISION", " FP32", {"precision": "fp32"}),
        ("_FORECAST", "on", {"forecast": True}),
        ("_FORECAST", "off", {"forecast": False}),
        ("_FORECAST", "3.5", {"forecast": True, "speed": 3.5}),
        ("_FORECAST", "1", {"forecast": False, "speed": 1.0}),
        *((name, text, {}) for name in ("", "_PRECISION", "_FORECAST") for text in ("maybe", "nan", "9")),
    ],
)
def test_a_variable_decides(monkeypatch, said, variable, text, expected):
    monkeypatch.setenv(f"ROCM_NINODES_SWITCH{variable}", text)
    setting = pack("nodes.setting")
    assert (setting.fixed(), "is ignored" in said()) == (expected, not expected)
    if "forecast" in expected:
        with pytest.raises(RuntimeError, match="ROCM_NINODES_SWITCH_FORECAST decides this"):
            setting.change({"forecast": not expected["forecast"]})


def test_a_released_setting_opens_and_a_damaged_one_leaves_the_switch_off(said):
    path, setting = BASE / "user" / "__rocm_ninodes" / "switch.json", pack("nodes.setting")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"format": 1, "on": true, "precision": "mixed"}')
    assert setting.current() == setting.Setting(True, "mixed")
    path.write_text('{"format": 2, "on": true, "precision": "auto", "forecast": true, "speed": 3, "awake": false}')
    assert setting.current() == setting.Setting(True, "auto", True, 3, False, resume=True, resume_after=60)
    for text in ("{", "[]", '{"format": 4, "on": true}', '{"format": 1, "on": 1}'):
        path.write_text(text)
        assert not setting.current().on
    path.unlink()
    assert "is ignored" in said()


def test_500_nodes_add_few_calls(monkeypatch):
    from switch_cost import fingerprinting

    off, on = (python_calls(fingerprinting, monkeypatch, state) for state in ("off", "on"))
    assert 250 < on - off < 500 * 25
