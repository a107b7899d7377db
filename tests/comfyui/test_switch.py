"""The switch, the report of a run and Compare with stock, on a real server."""

import asyncio
import cProfile
import json
import re

import numpy as np
import pytest
from comfy_host import BASE, nodes, pack
from PIL import Image
from switch_server import CLIP, changed, serve_with_another_pack

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert

SWITCH = "/rocm-ninodes/switch"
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
SAVER = {"8": node("TheirSaver", images=["6", 0])}


@pytest.fixture(scope="module")
def running(seeded_models):
    with serve_with_another_pack() as server:
        assert server.call(SWITCH) == {"on": False, "precision": "auto", "fixed": []}
        yield server


@pytest.fixture
def server(running):
    running.call(SWITCH, {"on": True, "precision": "auto"})
    return running


def run(server, workflow, **request):
    """Its history entry, with the types of the nodes that ran and the report."""
    job = server.call("/prompt", {"prompt": workflow, **request})["prompt_id"]
    entry = server.wait(job)
    entry["kinds"] = {key: each["class_type"] for key, each in entry["prompt"][2].items()}
    return entry | (server.call(f"/rocm-ninodes/report/{job}") if entry["status"]["completed"] else {})


def saved(server, entry):
    return Image.open(server.folder / "output" / entry["outputs"]["7"]["images"][-1]["filename"])


@pytest.mark.parametrize("workflow", [CLIP, CUSTOM], ids=["KSampler", "custom sampler"])
def test_on_gives_stocks_picture_from_our_nodes_and_the_saved_workflow_stays_stock(server, workflow):
    extra = {"extra_pnginfo": {"workflow": {"nodes": [{"type": "KSampler"}]}}}
    ours = run(server, workflow, extra_data=extra)
    assert [ours["kinds"][key] for key in "1256"] == [f"Ninodes{workflow[key]['class_type']}" for key in "1256"]
    assert ours["notice"].startswith("The picture is exact. What helped: ")
    assert "Decoded 1 clip of 5 frames at 48x32 pixels" in ours["text"]
    assert json.loads(saved(server, ours).info["workflow"]) == extra["extra_pnginfo"]["workflow"]
    server.call(SWITCH, {"on": False})
    stock = run(server, workflow)
    assert stock["kinds"] == {key: each["class_type"] for key, each in workflow.items()}
    assert stock["notice"] == "No ROCm node ran in this workflow."
    pictures = [np.asarray(saved(server, each), dtype=int) for each in (ours, stock)]
    assert pictures[0].std() > 5
    assert np.abs(pictures[0] - pictures[1]).max() <= 1


def test_the_cache_serves_unchanged_nodes_and_a_partial_run_is_reported_as_such(server):
    workflow = {**changed(CLIP, "5", seed=11), "9": node("SaveLatent", samples=["5", 0], filename_prefix="latent")}
    partial = run(server, workflow, partial_execution_targets=["9"])
    assert list(partial["outputs"]) == ["9"]
    assert partial["notice"].startswith("No picture was made")
    whole = run(server, workflow)
    assert {"1", "5"} <= set(whole["events"]["execution_cached"]["nodes"])
    assert re.search(r"KSampler: kept by ComfyUI.*VAE Decode: \d", whole["text"], re.DOTALL)


def test_an_error_is_on_the_users_node_and_there_is_no_report(server):
    wrong = {**CLIP, "5": node("EmptyLatentImage", width=32, height=32, batch_size=1)}
    entry = run(server, wrong)
    assert entry["events"]["execution_error"]["node_id"] == "6"
    with pytest.raises(NinodesError, match="No run with this id has finished"):
        server.call(f"/rocm-ninodes/report/{entry['prompt'][1]}")


@pytest.mark.parametrize("workflow", [CLIP, CUSTOM], ids=["KSampler", "custom sampler"])
def test_a_metadata_saver_still_finds_stocks_ids_and_the_tune_nodes_bring_the_gain(server, workflow):
    entry = run(server, workflow | SAVER)
    assert entry["outputs"]["8"]["found"][:2] == ["seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors"]
    assert all(entry["kinds"][key] == each["class_type"] for key, each in workflow.items())
    for words in ("Sampled 2 steps", "ROCm's own decoder", '"TheirSaver" may look them up by name'):
        assert words in entry["text"]
    again = run(server, entry["prompt"][2])
    assert again["kinds"] == entry["kinds"]
    assert "No ROCm node ran again" in again["notice"]


def test_a_model_and_a_picture_that_pass_through_a_switch_node_are_found(server):
    def either(link):
        return node("ComfySwitchNode", switch=True, on_true=link, on_false=link)

    workflow = changed(changed(CLIP, "5", model=["m", 0]), "7", images=["p", 0])
    workflow |= {"m": either(["1", 0]), "p": either(["6", 0])}
    entry = run(server, workflow | SAVER)
    assert (entry["notice"].startswith("The picture is exact."), "Sampled 2 steps" in entry["text"]) == (True, True)
    assert len(server.call("/rocm-ninodes/compare", {"prompt": workflow, "timed": 1})["runs"]) == 4


def test_the_precision_reaches_the_vae_is_remembered_and_its_advice_points_to_settings(server):
    server.call(SWITCH, {"precision": "mixed"})
    stored = json.loads((server.folder / "user" / "__rocm_ninodes" / "switch.json").read_bytes())
    assert stored == {"format": 1, "on": True, "precision": "mixed"}
    entry = run(server, CLIP)
    assert entry["notice"].startswith('The picture is nearly exact, because of "ROCm VAE Decode".')
    assert "(its precision is in Settings, under ROCm Ninodes): Set precision to fp32." in entry["text"]


def test_a_prompt_that_it_cannot_handle_runs_untouched_with_one_line(server):
    workflow = {"2": CLIP["2"], "3": node("VAESave", vae=["2", 0], filename_prefix="vae")}
    entry = run(server, workflow)
    assert (entry["kinds"]["2"], "saves a VAE" in entry["notice"]) == ("VAELoader", True)
    assert server.log().count(entry["notice"]) == 1
    with pytest.raises(NinodesError, match="Missing"):
        server.call("/prompt", {"prompt": {**CLIP, "9": node("Missing")}})
    assert "node 9 is a Missing, which is not installed" in server.log()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(("switch", each) for each in ([], {"on": "yes"}, {"precision": "bf16"}, {"precision": []}, {"path": 1})),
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


def test_the_report_node_comes_last_blames_the_forecast_and_remembers_it_from_the_cache(server):
    def report(workflow):
        return server.run({"0": node("NinodesReport"), **workflow})["outputs"]["0"]["text"][0]

    server.call(SWITCH, {"on": False})
    workflow = convert(changed(CLIP, "5", model=["f", 0], steps=10)).workflow
    workflow["f"] = {**node("NinodesForecastSteps", model=["1", 0], speed=2.0), "_meta": {"title": "Drafts"}}
    for text in (report(workflow), report(changed(workflow, "7", filename_prefix="other"))):
        assert text.startswith('The picture is approximate, because of "Drafts".')
        assert '"Drafts" forecast 5 of the model\'s 10 passes' in text
    assert "ROCm KSampler: kept by ComfyUI" in text

    unseen = {**changed(CLIP, "5", model=["c", 0]), "c": node("TheirCache", model=["1", 0]), "6": workflow["6"]}
    assert report(unseen).startswith('It is not known how faithful the picture is, because of "KSampler".')
    tuned = {**changed(CLIP, "6", vae=["t", 0]), "t": node("NinodesTuneVAE", vae=["2", 0], precision="mixed")}
    assert '"VAE Decode" (its precision is set in "ROCm Tune VAE"): Set precision to fp32.' in report(tuned)


def test_the_earlier_packs_monitor_is_left_out(server):
    monitor = {"m": node("ROCMVAEPerformanceMonitor", vae=["2", 0]), "s": node("PreviewAny", source=["m", 0])}
    assert run(server, CLIP | monitor)["kinds"].keys() == CLIP.keys()


def compared(server, workflow, timed):
    plan = server.call("/rocm-ninodes/compare", {"prompt": workflow, "timed": timed})
    entries = [server.run(each["prompt"]) for each in plan["runs"]]
    return server.call(f"/rocm-ninodes/compare/{plan['id']}"), entries


def test_a_comparison_reruns_each_stage_on_both_sides_and_its_text_holds_nothing_private(server):
    workflow = {**CLIP, "6": {**CLIP["6"], "_meta": {"title": "My secret title"}}}
    before = set((server.folder / "output").iterdir())
    result, entries = compared(server, workflow, 2)
    assert [each["prompt"][2]["6"]["class_type"] for each in entries] == ["VAEDecode"] * 3 + ["NinodesVAEDecode"] * 3
    for timed in (*entries[1:3], *entries[4:]):
        assert set(timed["events"]["execution_cached"]["nodes"]) == set("1234")
    assert [row[0] for row in result["rows"]] == ["KSampler", "My secret title", "All timed nodes"]
    assert re.fullmatch(r"ROCm (took|was) .*, and gave the (very )?same picture.*\.", result["verdict"])
    assert not re.search("secret|seeded|safetensors|/", result["text"])
    for name in result["pictures"][0].values():
        with Image.open(server.folder / "temp" / name) as clip:
            assert (clip.size, clip.n_frames) == ((48, 32), 5)
    assert set((server.folder / "output").iterdir()) == before


@pytest.mark.skipif(not nodes.SaveImage.RETURN_TYPES, reason="its Save Image hands nothing on")
def test_a_save_node_in_the_middle_is_left_out_of_a_comparison_too(server):
    onward = {"inverted": node("ImageInvert", image=["7", 0]), "9": node("PreviewImage", images=["inverted", 0])}
    before = set((server.folder / "output").iterdir())
    result, _ = compared(server, CLIP | onward, 1)
    assert (len(result["pictures"]), set((server.folder / "output").iterdir())) == (2, before)


def test_a_comparison_loads_nothing_for_a_branch_that_is_not_taken(server):
    unused = {"no VAE": node("TheirEmptyLoader"), "other": changed(CLIP, "6", vae=["no VAE", 0])["6"]}
    unused["p"] = node("ComfySwitchNode", switch=True, on_true=["6", 0], on_false=["other", 0])
    result, entries = compared(server, changed(CLIP, "7", images=["p", 0]) | unused, 1)
    assert "same picture" in result["verdict"]
    assert not any("no VAE" in each["events"]["execution_cached"]["nodes"] for each in entries)


def test_another_packs_nodes_get_no_promise_that_does_not_hold(monkeypatch):
    class Both:
        RETURN_TYPES, OUTPUT_NODE = ("IMAGE",), True

        @classmethod
        def INPUT_TYPES(cls):
            return {"optional": {"model": ("MODEL",), "images": ("IMAGE",)}, "hidden": {"prompt": "PROMPT"}}

    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "Both", Both)
    switch, catalog = pack("rocm_ninodes.workflows.switching").switch, pack("nodes.catalog").kind_of
    alone = {"1": CHECKPOINT["1"], "2": node("Both", model=["1", 0])}
    assert "by name. If you swap" in switch(alone, catalog).note
    saving = {key: CHECKPOINT[key] for key in "146"} | {"2": node("Both", images=["6", 0])}
    assert "It still tunes the VAE." in switch(saving, catalog).note
    with pytest.raises(RuntimeError, match='"Both" may save files on each run'):
        pack("rocm_ninodes.workflows.comparing").plan_comparison(
            saving | {"7": node("PreviewImage", images=["2", 0])}, catalog, "auto"
        )


def test_a_comparison_says_that_a_forecast_differs(server):
    forecast = {"f": node("NinodesForecastSteps", model=["1", 0], speed=2.0)}
    result, _ = compared(server, changed(CLIP, "5", model=["f", 0], steps=10) | forecast, 1)
    assert re.fullmatch(r"In one timed run, .* differs, because it forecasts steps\.", result["verdict"])
    assert "PSNR" in result["difference"]


def test_a_wrong_picture_is_a_fault_in_any_run():
    import torch

    plan = pack("rocm_ninodes.workflows.comparing").plan_comparison
    decode = {"2": CLIP["2"], "5": node("EmptyLatentImage"), "6": CLIP["6"], "7": CLIP["7"]}
    comparison = pack("nodes.compare.session").Comparison(plan(decode, pack("nodes.catalog").kind_of, "auto"), 1)
    for number, error in enumerate((0, 0, 0.01, 0)):
        comparison.readings[number]["6"] = pack("rocm_ninodes.device.meter").Reading(1 / (1 + number))
        comparison.keep(number, 0, torch.full((1, 8, 8, 3), 0.5 + error))
    assert "more than rounding explains, so the times do not count" in comparison.result()["verdict"]


@pytest.fixture
def handler(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_SWITCH", "on")
    return lambda prompt: pack("nodes.switch.handler").switch_prompt({"prompt": prompt})["prompt"]


CHECKPOINT = {
    "1": node("CheckpointLoaderSimple", ckpt_name="seeded_flux_narrow.safetensors"),
    "4": node("EmptyLatentImage", width=32, height=32, batch_size=1),
    "6": node("VAEDecode", samples=["4", 0], vae=["1", 2], precision="bf16"),
    "7": node("SaveImage", images=["6", 0], filename_prefix="a"),
    "8": node("VAEEncodeForInpaint", vae=["1", 2]),
}


def test_the_variables_decide_and_fp32_never_reaches_the_denoiser(handler, monkeypatch):
    assert "precision" not in handler(CHECKPOINT)["6"]["inputs"]
    monkeypatch.setenv("ROCM_NINODES_SWITCH_PRECISION", "fp32")
    prompt = handler(CHECKPOINT)
    tune = prompt[prompt["8"]["inputs"]["vae"][0]]
    assert [each["inputs"]["precision"] for each in (prompt["1"], prompt["6"], tune)] == ["mixed", "fp32", "fp32"]
    with pytest.raises(RuntimeError, match="ROCM_NINODES_SWITCH decides this"):
        pack("nodes.switch.setting").change({"on": False})


def test_a_damaged_setting_leaves_the_switch_off(said):
    path = BASE / "user" / "__rocm_ninodes" / "switch.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    for text in ("{", "[]", '{"format": 2, "on": true}', '{"format": 1, "on": 1}'):
        path.write_text(text)
        assert not pack("nodes.switch.setting").current().on
    path.unlink()
    assert "is ignored" in said()


def test_a_node_that_another_pack_has_patched_stays_and_is_tuned(handler, monkeypatch):
    monkeypatch.setattr(nodes.VAEDecode, "decode", lambda self, vae, samples: None)
    prompt = handler(CHECKPOINT)
    assert [prompt[key]["class_type"] for key in "16"] == ["NinodesCheckpointLoaderSimple", "VAEDecode"]


def test_a_node_whose_inputs_cannot_be_read_may_be_a_saver(handler, monkeypatch):
    monkeypatch.setitem(
        nodes.NODE_CLASS_MAPPINGS, "Odd", type("Odd", (), {"INPUT_TYPES": lambda: {"required": {"a": 1}}})
    )
    prompt = handler({**CHECKPOINT, "9": node("Odd")})
    assert [prompt[key]["class_type"] for key in ("6", "6:rocm-vae")] == ["VAEDecode", "NinodesTuneVAE"]


def test_500_nodes_take_linear_work_and_still_validate(handler):
    import execution

    prompt = {}
    for copy in range(125):
        text = json.dumps({key: CHECKPOINT[key] for key in "1467"})
        prompt |= json.loads(re.sub(r'"(\d)"', rf'"{copy}:\1"', text))
    calls = []
    for size in (100, 500):
        with cProfile.Profile() as profile:
            result = handler(dict(list(prompt.items())[:size]))
        calls.append(sum(each.callcount for each in profile.getstats()))
    assert calls[1] < min(5.5 * calls[0], 500 * 200)  # at 200 calls a node, that is well under 50 ms
    assert sum(each["class_type"].startswith("Ninodes") for each in result.values()) == 250
    valid, _, outputs, errors = asyncio.run(execution.validate_prompt("id", result, ["0:7", "124:7"]))
    assert (valid, len(outputs), errors) == (True, 2, {})


def test_memory_outlasts_many_other_runs_and_then_knows_that_it_has_forgotten():
    history, outcome = pack("nodes.history"), pack("rocm_ninodes.records.outcome").RunOutcome("NinodesKSampler")
    memory = history.Memory()
    for number in range(history.MOST_OUTCOMES):
        memory.add(f"prompt {number}", "5", f"inputs {number}", outcome, {})
    assert (memory.find("later", "5", "inputs 0").prompt_id, memory.has_forgotten) == ("prompt 0", False)
    memory.add("last", "5", "other inputs", outcome, {})
    assert (memory.find("later", "5", "inputs 0"), memory.has_forgotten) == (None, True)
