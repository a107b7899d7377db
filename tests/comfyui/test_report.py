"""The report on real runs: its words are true, and its advice works."""

import random
import re
import time

import numpy as np
import pytest
from comfy_host import on_one_host, pack
from PIL import Image
from switch_server import CLIP, OFF, SAVER, SWITCH, changed, fresh, meddle, messages, pixels, run, wait_until, with_lora

from rocm_ninodes.accuracy import bound_for
from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert

REPORT = {"0": node("NinodesReport")}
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
        assert text.startswith("The workflow did not run")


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


UNMATCHED = 'A LoRA in "Mine" changed nothing'
UNMERGED = 'A LoRA in "Mine" could not be merged'


def named(workflow, title="Mine"):
    return workflow | {"lora": workflow["lora"] | {"_meta": {"title": title}}}


def alarms(server, workflow):
    """The notices of faults that an editor gets before the sampler's first step."""
    server.call("/rocm-ninodes/editor", {"client": "listening"})
    heard = messages(server, fresh(workflow), client="listening")
    step = next(at for at, each in enumerate(heard) if each["type"] == "progress" and each["data"]["node"] == "5")
    found = [(at, each["data"]) for at, each in enumerate(heard) if "culprit" in each["data"]]
    assert all(at < step for at, _ in found)
    report = server.call(f"/rocm-ninodes/report/{heard[-1]['data']['prompt_id']}")
    return [
        (notice["culprit"], notice["text"].partition(" with the")[0].partition(", because")[0]) for _, notice in found
    ], report


@pytest.mark.parametrize(
    ("layers", "words", "line"),
    [
        (
            {"strangers": "abc"},
            UNMATCHED,
            "Mine:\n  ComfyUI logged 6 warnings, first:\n    lora key not loaded: lora_unet",
        ),
        ({"fits": "k", "misfits": "qv"}, UNMERGED, "ERROR lora diffusion_model.blocks.0.self_attn."),
        ({"fits": "q", "strangers": "a"}, None, "Mine:\n  ComfyUI logged 2 warnings:\n"),
    ],
    ids=["for another model", "of another size", "with a few spare keys"],
)
def test_a_lora_that_does_not_work_is_named_before_the_first_step_and_again_from_the_cache(server, layers, words, line):
    workflow = named(with_lora(server, CLIP, "-".join(layers), **layers))
    notices, report = alarms(server, workflow)
    assert notices == ([("lora", words)] if words else [])
    assert line in report["text"]
    assert report["notice"].startswith(words or "The picture is exact.")
    notices, report = alarms(server, named(workflow, "Renamed"))
    assert notices == ([("lora", words.replace("Mine", "Renamed"))] if words else [])
    assert ("A LoRA" in report["notice"]) == bool(words)


@on_one_host
def test_a_lora_that_has_been_mended_or_taken_out_is_no_longer_blamed(server):
    workflow = named(with_lora(server, CLIP, "mended", strangers="a"))
    assert UNMATCHED in run(server, workflow)["notice"]
    with_lora(server, CLIP, "mended", fits="q")
    run(server, CLIP)  # ComfyUI drops the node's result
    for seeded in (workflow, fresh(workflow)):
        assert not re.search("LoRA in|logged", run(server, seeded)["text"])
    both = named(with_lora(server, with_lora(server, CLIP, "first", misfits="q", key="first"), "second", fits="k"))
    assert 'A LoRA in "Mine", or in a node before it, could not be merged' in run(server, both)["notice"]
    assert "LoRA in" not in run(server, changed(both, "lora", model=["1", 0]))["text"]


@on_one_host
def test_the_log_is_bounded_raises_no_notice_reaches_no_picture_and_its_handler_goes(server):
    def handlers():
        server.call(SWITCH, OFF)
        return server.run({"0": node("TheirHandlers", serial=str(time.monotonic_ns()))})["outputs"]["0"]["names"]

    workflow = changed(CLIP, "7", images=["9", 0]) | {"9": node("TheirChatter", images=["6", 0], count=500)} | REPORT
    entry = run(server, workflow)
    (lines,) = (lines for key, lines in entry["sections"] if key == "9")
    assert lines[1:3] == ["ComfyUI logged 501 warnings, first:", "  clip missing: ['text_projection.weight']"]
    assert [len(line) for line in lines[3:]] == [202, 202]
    assert not re.search("warning|LoRA", entry["notice"])
    with Image.open(server.folder / "output" / entry["outputs"]["7"]["images"][0]["filename"]) as picture:
        assert "clip missing" not in str(picture.info)
    run(server, fresh(CLIP) | {"2": node("TheirEmptyLoader")})
    wait_until(lambda: "Console" not in handlers())


def test_a_report_that_is_not_there_says_why(server):
    with pytest.raises(NinodesError, match="Reports are not kept over a restart"):
        server.call("/rocm-ninodes/report/from-before")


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
    found = re.search(r"The model ran on (\d+) of \d+ steps\. Approximate", text)
    return int(found[1]) if found else 99


def follow(step, workflow, setting):
    """The workflow and the setting after a piece of advice, and what it has promised of the next report."""
    if "put ROCm Forecast Steps before" in step:
        return (
            through(workflow, "NinodesForecastSteps", speed=2.0),
            setting,
            lambda before, after: real_passes(after) < 12,
        )
    if found := re.match(r'"(\w+)" is another pack\'s node, which ours cannot speed up', step):
        (key,) = (key for key, each in workflow.items() if each["class_type"] == found[1])
        assert found[1].startswith("Their")
        again = changed(workflow, key, uncached=1)
        return again, setting | {"on": True}, lambda before, after: not re.search(f"^{found[1]}:", after, re.MULTILINE)
    if "turn the switch on" in step:
        return workflow, setting | {"on": True}, lambda before, after: "not checked" not in after
    if found := re.search(r"set speed to ([\d.]+\d|\d)\.(?: The model then runs (\w+) more)?", step):
        speed = float(found[1])
        more = 1 if found[2] == "once" else int(found[2] or 0)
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
        workflow = changed(workflow, "5" if "in Settings" in step else "NinodesForecastSteps", model=["1", 0])
    workflow = changed(workflow, "5", steps=12) if "in a run of" in step else workflow
    return workflow, setting, lambda before, after: step not in after


@on_one_host
def test_every_report_is_true_and_its_advice_does_what_it_says(server):
    meddle(server, "long")
    draw = random.Random(3)
    seen = set()
    slow = changed(CLIP, "7", images=["9", 0]) | {"9": node("TheirWait", images=["6", 0], seconds=0.2)} | SAVER
    server.run(changed(slow, "9", seconds=0.0))  # so that only the wait is left to run
    for workflow, setting in [(slow, {"on": True}), *(drawn(draw) for _ in range(40))]:
        server.call(SWITCH, setting)
        entries = [run(server, workflow) for _ in range(1 + (draw.random() < 0.3))]
        text, log, finished = entries[-1]["text"], entries[-1]["log"], entries[-1]["status"]["completed"]
        assert not re.search(r"saved|helped|No gain|Nothing to change", text + entries[-1]["notice"])
        for used in re.findall(r"Used: ([^.]+)", entries[-1]["notice"]):
            assert all(name in log for name in re.split(", | and ", used)), text
        seen |= {words for words in ("Used: ", "picture is exact", "failed: ") if words in text}
        if not finished:
            assert re.match(r'"(ROCm )?VAE Decode[^"]*" failed: ', text), text
            continue
        if "The picture is exact" in text:
            server.call(SWITCH, OFF)
            apart = np.abs(pixels(entries[-1]) - pixels(run(server, convert(workflow, to_stock=True).workflow))).max()
            assert apart <= bound_for(["fp32"], ["fp32"]).largest, text
        for step in re.findall(r"^  \d\. (.*)", text, re.MULTILINE):
            followed, new_setting, promise = follow(step, workflow, setting)
            server.call(SWITCH, new_setting)
            assert promise(text, after := run(server, followed)["text"]), (step, after)
            seen.add(re.search("another pack|Forecast Steps before|switch on|set speed|Set precision|It ", step)[0])
    assert len(seen) == 9, sorted(seen)


@on_one_host
def test_memory_outlasts_many_other_runs_and_then_knows_that_it_has_forgotten():
    history, outcome = pack("nodes.run.history"), pack("rocm_ninodes.records.outcome").RunOutcome("NinodesKSampler")
    memory = history.Memory()
    for number in range(history.MOST_OUTCOMES):
        memory.add(f"prompt {number}", "5", f"inputs {number}", outcome)
    assert (memory.find("later", "5", "inputs 0").prompt_id, memory.has_forgotten) == ("prompt 0", False)
    memory.add("last", "5", "other inputs", outcome)
    assert (memory.find("later", "5", "inputs 0"), memory.has_forgotten) == (None, True)
