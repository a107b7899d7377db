"""Swapping nodes, and opening the earlier pack's workflows."""

import json

import pytest
from places import COMFYUI, ROOT
from playwright.sync_api import expect
from switch_server import CLIP, fresh

from rocm_ninodes.workflows.building import node as api_node
from rocm_ninodes.workflows.twins import WIDGETS

from .editor import (
    PROMPT,
    TITLE,
    command,
    notice,
    open_prompt,
    open_workflow,
    pause,
    queue,
    shoot,
    without_titles,
)


def test_a_workflow_of_the_earlier_pack_opens_with_its_precision_and_without_its_monitor(page):
    workflow = json.loads((ROOT / "example_workflows" / "SDXL.json").read_bytes())
    nodes = {each["type"]: each for each in workflow["nodes"]}
    sampler, decode = nodes["NinodesKSampler"], nodes["NinodesVAEDecode"]
    sampler.update(type="ROCMOptimizedKSampler", widgets_values=[*sampler["widgets_values"][:7], False, "fp32", True])
    names = [*WIDGETS["KSampler"][0], "optimize_for_video", "precision_mode", "compatibility_mode"]
    named = dict(zip(names, sampler["widgets_values"], strict=True))
    decode.update(type="ROCMOptimizedVAEDecodeV2", widgets_values=[768, 96, True, "auto"])
    lora = {**sampler, "id": 50, "type": "ROCMLoRALoader", "widgets_values": ["a.safetensors", 0.5, 1], "order": 3}
    lora["inputs"] = [{"name": "model", "type": "MODEL", "link": 3}, {"name": "clip", "type": "CLIP", "link": None}]
    lora["outputs"] = [{"name": "MODEL", "type": "MODEL", "links": [50]}, {"name": "CLIP", "type": "CLIP", "links": []}]
    sampler["inputs"] = [{**sampler["inputs"][0], "link": 50}, *sampler["inputs"][1:]]
    next(link for link in workflow["links"] if link[0] == 3)[3] = 50
    workflow["nodes"].append(lora), workflow["links"].append([50, 50, 0, sampler["id"], 0, "MODEL"])
    sampler.update(widgets_values_named=named, title=TITLE)
    monitor = {"id": 51, "type": "ROCMVAEPerformanceMonitor", "pos": [0, 0], "size": [200, 90], "widgets_values": [9]}
    opened = open_workflow(page, {**workflow, "nodes": [*workflow["nodes"], monitor], "last_node_id": 51})
    assert all(each["known"] or each["type"].endswith("Note") for each in opened.values())
    assert 51 not in opened
    prompt = page.evaluate("app.graphToPrompt().then(each => each.output)")
    shoot(page, "replaced")
    lines = notice(page, "legacy").locator("li").all_inner_texts()
    assert lines[0].startswith(f'"{TITLE}" is now ROCm KSampler. It now really samples in fp32')
    assert lines[1:3] == ['"VAE Performance Monitor" is removed.', '"Optimized VAE Decode V2" is now ROCm VAE Decode.']
    assert prompt["50"]["inputs"] == {"model": ["1", 0], "lora_name": "a.safetensors", "strength_model": 0.5}
    assert prompt["50"]["class_type"] == "LoraLoaderModelOnly"
    sampler, decode = (prompt[str(each["id"])]["inputs"] for each in (sampler, decode))
    assert (sampler["precision"], sampler["model"], sampler["steps"]) == ("fp32", ["50", 0], 25)
    assert (decode["precision"], decode["tile_size"]) == ("auto", 768)


def test_a_file_of_the_earlier_pack_in_the_api_format_opens_and_runs(page):
    sampler = api_node("ROCmKSampler", **fresh(CLIP)["5"]["inputs"] | {"steps": ["22", 0]}, precision_mode="bf16")
    decode = api_node("ROCMOptimizedVAEDecodeV2Phase3", **CLIP["6"]["inputs"], tile_size=768, precision_mode="fp32")
    monitor = {
        "20": api_node("ROCMVAEPerformanceMonitor", vae=["2", 0]),
        "21": api_node("PreviewAny", source=["20", 0]),
    }
    kept = {**CLIP, "22": api_node("PrimitiveInt", value=2)}
    warnings = []
    page.on("console", lambda message: warnings.append(message.text))
    open_prompt(page, {**kept, "5": sampler, "6": decode, **monitor}, "old", False)
    expect(notice(page, "legacy")).to_contain_text("is now ROCm VAE Decode")
    shoot(page, "replaced, from the API format")
    assert page.get_by_text("Missing Node").count() == 0
    assert not [text for text in warnings if "node type" in text]
    sampler["inputs"]["precision"] = sampler["inputs"].pop("precision_mode")
    kept["5"] = api_node("NinodesKSampler", **sampler["inputs"])
    kept["6"] = api_node("NinodesVAEDecode", **CLIP["6"]["inputs"], precision="fp32", tile_size=768)
    assert without_titles(page.evaluate(PROMPT)) == kept
    open_workflow(page, page.evaluate("app.graph.serialize()"))
    assert without_titles(page.evaluate(PROMPT)) == kept
    queue(page)
    page.wait_for_function("app.nodeOutputs[7]?.images.length == 5")


def test_swapping_all_and_undoing_it_keep_what_was_typed_into_a_blueprint(page):
    values = "Object.fromEntries(app.graph.nodes[0].widgets.map(w => [w.name, w.value]))"
    swapped = "[...app.graph.subgraphs.values()].some(graph => graph.nodes.some(n => n.type == 'NinodesVAEDecode'))"
    open_workflow(page, json.loads((COMFYUI / "blueprints" / "Text to Video (Wan 2.2).json").read_bytes()))
    typed = {"text": "a lighthouse", "width": 320}
    page.evaluate(
        "typed => app.graph.nodes[0].widgets.forEach(w => w.name in typed && (w.value = typed[w.name]))", typed
    )
    for name, state in (("RocmNinodes.ToRocm", swapped), ("Comfy.Undo", f"!{swapped}")):
        command(page, name)
        page.wait_for_function(state)
        assert page.evaluate(values).items() >= typed.items()
        assert "a lighthouse" in json.dumps(page.evaluate(PROMPT))


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "Vue"])
def test_a_nodes_menu_swaps_it_and_back_and_a_command_swaps_all_in_one_undo(page, vue):
    def wait_for(*kinds):
        page.wait_for_function(
            "kinds => [1, 5, 6].every((id, at) => app.graph.getNodeById(id)?.type == kinds[at])"
            " && !app.extensionManager.workflow.activeWorkflow.changeTracker._restoringState",
            arg=kinds,
        )

    def choose(words):
        page.evaluate("() => { app.canvas.centerOnNode(app.graph.getNodeById(5)); app.canvas.draw(true, true) }")
        pause(page, 200)
        x, y = page.evaluate("app.canvasPosToClientPos(app.graph.getNodeById(5).pos)")
        page.mouse.click(x + 90, y - 12, button="right")
        page.get_by_text(words).click()

    open_prompt(page, CLIP, f"twins {vue}", vue)
    choose("Swap for its ROCm twin")
    wait_for("UNETLoader", "NinodesKSampler", "VAEDecode")
    twin = api_node("NinodesKSampler", **CLIP["5"]["inputs"], precision="auto")
    assert without_titles(page.evaluate(PROMPT)) == {**CLIP, "5": twin}
    choose("Swap for stock's node")
    wait_for("UNETLoader", "KSampler", "VAEDecode")
    command(page, "RocmNinodes.ToRocm")
    wait_for("NinodesUNETLoader", "NinodesKSampler", "NinodesVAEDecode")
    assert page.evaluate("(n => n.computeSize().every((size, side) => size <= n.size[side]))(app.graph.getNodeById(6))")
    page.evaluate("app.canvas.centerOnNode(app.graph.getNodeById(6))")
    shoot(page, f"twin, Vue {vue}")
    command(page, "Comfy.Undo")
    wait_for("UNETLoader", "KSampler", "VAEDecode")
    assert without_titles(page.evaluate(PROMPT)) == CLIP


def test_a_node_in_a_subgraph_is_swapped_there(page):
    open_prompt(page, CLIP, "inner twin", False)
    page.evaluate("app.canvas.selectItems([5, 6].map(id => app.graph.getNodeById(id)))")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    before = without_titles(page.evaluate(PROMPT))
    page.evaluate("() => { const n = app.graph.nodes.find(n => n.subgraph); app.canvas.openSubgraph(n.subgraph, n) }")
    page.evaluate(
        "app.collectNodeMenuItems(app.canvas.graph.nodes.find(n => n.type == 'KSampler'))"
        ".find(each => each?.content.includes('twin')).callback()"
    )
    assert page.evaluate("app.canvas.graph.nodes.map(n => n.type).sort()") == ["NinodesKSampler", "VAEDecode"]
    command(page, "RocmNinodes.ToStock")
    assert without_titles(page.evaluate(PROMPT)) == before
    command(page, "Comfy.Graph.ExitSubgraph")
