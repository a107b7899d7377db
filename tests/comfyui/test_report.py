"""The report on real runs: its words are true, and its advice works."""

import random
import re

import numpy as np
from comfy_host import on_one_host, pack
from switch_server import CLIP, OFF, SAVER, SWITCH, changed, meddle, pixels, run

from rocm_ninodes.accuracy import sampled_bound
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert

REPORT, NOTHING = {"0": node("NinodesReport")}, "Nothing to change."
TILES = {"tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}
EASY = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}


def shown(server, workflow, **request):
    return run(server, REPORT | workflow, **request)["outputs"]["0"]["text"][0]


def through(workflow, kind, **inputs):
    return changed(workflow, "5", model=[kind, 0]) | {
        kind: node(kind, model=workflow["5"]["inputs"]["model"], **inputs)
    }


def test_the_report_node_comes_last_blames_the_forecast_and_remembers_it_from_the_cache(server):
    server.call(SWITCH, OFF)
    workflow = convert(through(changed(CLIP, "5", steps=10), "NinodesForecastSteps", speed=2.0)).workflow
    workflow["NinodesForecastSteps"]["_meta"] = {"title": "Drafts"}
    for text in (shown(server, workflow), shown(server, changed(workflow, "7", filename_prefix="other"))):
        assert text.startswith('The picture is approximate, because of "Drafts".')
    assert "ROCm KSampler: kept by ComfyUI" in text
    tuned = {**changed(CLIP, "6", vae=["t", 0]), "t": node("NinodesTuneVAE", vae=["2", 0], precision="mixed")}
    assert '"VAE Decode" (its precision is set in "ROCm Tune VAE"): Set precision to fp32.' in shown(server, tuned)


def test_a_report_that_ran_alone_says_so(server):
    missing = changed(CLIP, "1", unet_name="missing.safetensors")
    for text in (shown(server, CLIP, partial_execution_targets=["0"]), shown(server, missing)):
        assert (text.startswith("The workflow did not run"), NOTHING in text) == (True, False)


def test_a_branch_that_was_not_taken_does_not_count(server):
    other = {
        "t": node("VAEDecodeTiled", **CLIP["6"]["inputs"], **TILES),
        "p": node("ComfySwitchNode", switch=True, on_true=["6", 0], on_false=["t", 0]),
    }
    assert shown(server, changed(CLIP, "7", images=["p", 0]) | other).startswith("The picture is exact.")


def test_another_packs_step_cache_is_named_and_its_guidance_is_no_cache(server):
    assert 'approximate, because of "TheirCache"' in shown(server, through(changed(CLIP, "5", steps=4), "TheirCache"))
    text = shown(server, through(CLIP, "TheirGuidance"))
    assert ('exact, apart from the effect of "TheirGuidance"' in text, "cache" in text) == (True, False)


def drawn(draw):
    workflow = changed(changed(CLIP, "4", width=32, height=16), "5", steps=draw.choice([2, 12]), cfg=1.0) | SAVER
    workflow = changed(workflow, "5", sampler_name=draw.choice(["euler", "euler", "euler_ancestral"]))
    del workflow["7"]
    if patch := draw.choice([None, None, None, "TheirCache", "TheirGuidance", "EasyCache"]):
        workflow = through(workflow, patch, **EASY if patch == "EasyCache" else {})
    if draw.random() < 0.2:
        workflow["6"] = node("VAEDecodeTiled", **CLIP["6"]["inputs"], **TILES)
    if draw.random() < 0.15:
        workflow["2"] = node("TheirEmptyLoader")
    for key, choices in (("5", ["auto", "auto", "bf16"]), ("6", ["auto", "mixed", "fp16"])):
        if draw.random() < 0.4:
            workflow[key] = node(
                f"Ninodes{workflow[key]['class_type']}", **workflow[key]["inputs"], precision=draw.choice(choices)
            )
    if draw.random() < 0.25:
        workflow = through(workflow, "NinodesForecastSteps", speed=draw.choice([2.0, 5.0]))
    setting = {
        "on": draw.random() < 0.7,
        "precision": draw.choice(["auto", "auto", "mixed"]),
        "forecast": draw.random() < 0.2,
        "speed": 4,
    }
    return workflow, setting


def real_passes(text):
    forecast, passes = map(int, (re.findall(r"Forecast (\d+) of the model's (\d+)", text) or [(0, 99)])[0])
    return passes - forecast


def follow(step, workflow, setting):
    """The workflow and the setting after a piece of advice, and what it has promised of the next report."""
    if "put ROCm Forecast Steps before" in step:
        return (
            through(workflow, "NinodesForecastSteps", speed=2.0),
            setting,
            lambda before, after: real_passes(after) < 12,
        )
    if "turn the switch on" in step:
        return workflow, setting | {"on": True}, lambda before, after: "not checked" not in after
    if found := re.search(r"set speed to ([\d.]+\d|\d)\.(?: It runs (\d+) more)?", step):
        speed, more = float(found[1]), int(found[2] or 0)
        promise = lambda before, after: real_passes(after) == (real_passes(before) + more if more else 99)  # noqa: E731
        if "in Settings" in step:
            return workflow, setting | {"speed": speed}, promise
        return changed(workflow, "NinodesForecastSteps", speed=speed), setting, promise
    if found := re.search(r"Set precision to (\w+)", step):
        promise = lambda before, after: f"with precision {found[1]}" in after and "Warning" not in after  # noqa: E731
        if "in Settings" in step:
            return workflow, setting | {"precision": found[1]}, promise
        return changed(workflow, "6", precision=found[1]), setting, promise
    assert re.search("It did nothing|It stopped", step), step
    if "Use euler" in step:
        workflow = changed(workflow, "5", sampler_name="euler")
    if "Keep only one" in step:
        workflow = changed(workflow, "NinodesForecastSteps", model=["1", 0])
    workflow = changed(workflow, "5", steps=12) if "in a run of" in step else workflow
    return workflow, setting, lambda before, after: step not in after


@on_one_host
def test_every_report_is_true_and_its_advice_does_what_it_says(server):
    meddle(server, "long")
    draw, seen = random.Random(3), set()
    for _ in range(40):
        workflow, setting = drawn(draw)
        server.call(SWITCH, setting)
        entries = [run(server, workflow) for _ in range(1 + (draw.random() < 0.3))]
        text, log, finished = entries[-1]["text"], entries[-1]["log"], entries[-1]["status"]["completed"]
        if NOTHING in text:
            assert (finished, "Ninodes" in log or "kept by" in text, "lost" in text) == (True, True, False), text
        for gain in re.findall(r"What helped: ([^.(]+)", text.partition("\n")[0]):
            assert ("saved by" in log) or (gain == "forecast steps" and "the model ran on" in log), text
        seen |= {words for words in (NOTHING, "What helped", "picture is exact", "did not finish") if words in text}
        if not finished:
            assert text.startswith("The run did not finish.")
            continue
        if "The picture is exact" in text:
            server.call(SWITCH, OFF)
            apart = np.abs(pixels(entries[-1]) - pixels(run(server, convert(workflow, to_stock=True).workflow))).max()
            assert apart <= sampled_bound(["fp32"], ["fp32"]).largest, text
        for step in re.findall(r"^\d\. (.*)", text, re.MULTILINE):
            if blamed := re.match(r'"(\w+)" is another pack\'s node', step):  # it happened to take the longest
                assert blamed[1].startswith("Their")
                continue
            followed, new_setting, promise = follow(step, workflow, setting)
            server.call(SWITCH, new_setting)
            assert promise(text, after := run(server, followed)["text"]), (step, after)
            seen.add(re.search("Forecast Steps before|switch on|set speed|Set precision|It ", step)[0])
    assert len(seen) == 9, sorted(seen)


def test_memory_outlasts_many_other_runs_and_then_knows_that_it_has_forgotten():
    history, outcome = pack("nodes.history"), pack("rocm_ninodes.records.outcome").RunOutcome("NinodesKSampler")
    memory = history.Memory()
    for number in range(history.MOST_OUTCOMES):
        memory.add(f"prompt {number}", "5", f"inputs {number}", outcome)
    assert (memory.find("later", "5", "inputs 0").prompt_id, memory.has_forgotten) == ("prompt 0", False)
    memory.add("last", "5", "other inputs", outcome)
    assert (memory.find("later", "5", "inputs 0"), memory.has_forgotten) == (None, True)
