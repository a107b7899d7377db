"""Finding our nodes, their help and the examples."""

import json

import pytest
from places import ROOT
from playwright.sync_api import expect

from tools.environment import FRONTEND_VERSION

from .editor import (
    command,
    open_workflow,
    pause,
    shoot,
)

EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))


def test_the_frontend_is_the_one_that_users_have(page):
    assert page.evaluate("__COMFYUI_FRONTEND_VERSION__") == FRONTEND_VERSION


def test_our_nodes_are_found_by_a_problem(page):
    open_workflow(page, {"nodes": [], "links": [], "version": 0.4})
    # Not by a double click: the canvas drops one whose presses fall on the same tick of its clock.
    command(page, "Workspace.SearchBox.Toggle")
    for words, titles in {
        "strix halo": ["ROCm VAE Decode", "ROCm KSampler", "ROCm Load Checkpoint"],
        "black image": ["ROCm KSampler", "ROCm VAE Decode"],
        "black picture": ["ROCm SamplerCustomAdvanced", "ROCm Tune Model"],
        "out of memory": ["ROCm VAE Decode", "ROCm KSampler", "ROCm VAE Encode"],
        "seams": ["ROCm VAE Decode (Tiled)", "ROCm Tune VAE"],
        "slow": ["ROCm Forecast Steps (approximate)", "ROCm Report"],
        "faster": ["ROCm Forecast Steps (approximate)", "ROCm VAE Decode"],
    }.items():
        results, box = page.get_by_test_id("result-item"), page.locator("[role=dialog] input").first
        box.fill("qqqqzzzz")
        results.first.wait_for(state="detached")
        box.fill(words)
        for title in titles:
            results.get_by_text(title, exact=True).first.wait_for()
    page.keyboard.press("Escape")


def test_an_example_offers_its_models_and_a_node_its_help(page):
    open_workflow(page, json.loads((ROOT / "example_workflows" / "WAN 320x320x17.json").read_bytes()), keep_errors=True)
    page.get_by_test_id("error-overlay-see-errors").click()
    expect(page.get_by_test_id("missing-model-download")).to_have_count(3)
    page.evaluate("app.canvas.selectItems([app.graph.nodes.find(n => n.type == 'NinodesVAEDecode')])")
    page.get_by_test_id("panel-tab-info").click()
    page.locator(".node-help-content").get_by_text("Which precision").wait_for()
    shoot(page, "help")
    page.get_by_role("button", name="Toggle properties panel").click()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_opens_with_no_missing_node_or_shifted_value(page, server, path):
    saved, known = json.loads(path.read_bytes()), server.call("/object_info")
    opened = open_workflow(page, saved, as_template=True)
    pause(page, 0)
    assert page.evaluate("app.canvas.ds.scale") * 14 >= 8.5, "below 8 pixels, the editor draws no text"
    shoot(page, path.stem)
    assert page.request.get(f"{server.url}/api/workflow_templates/rocm-ninodes/{path.stem}.jpg").ok
    (note,) = (each["widgets_values"][0] for each in saved["nodes"] if each["type"] == "MarkdownNote")
    for node in (each for each in saved["nodes"] if not each["type"].endswith("Note")):
        models = node["properties"].get("models", [])
        assert [each["name"] for each in models] == [v for v in node["widgets_values"] if ".safetensors" in str(v)]
        assert all(each["url"] in note and each["directory"] in server.call("/models") for each in models)
        assert opened[node["id"]]["known"], node["type"]
        assert [value for _, value in opened[node["id"]]["widgets"]][: len(node["widgets_values"])] == node[
            "widgets_values"
        ]

    for node in page.evaluate("app.graphToPrompt().then(each => each.output)").values():
        declared = known[node["class_type"]]["input"]
        assert declared["required"].keys() <= node["inputs"].keys()
        for name, value in node["inputs"].items():
            kind, options, *_ = [*{**declared["required"], **declared.get("optional", {})}[name], {}]
            if kind in ("INT", "FLOAT"):
                assert options["min"] <= value <= options["max"], name
            elif (kind == "COMBO" or isinstance(kind, list)) and not str(value).endswith((".safetensors", ".png")):
                assert value in options.get("options", kind), name


def test_the_examples_and_help_pages_are_served(server):
    assert sorted(server.call("/workflow_templates")["rocm-ninodes"]) == sorted(path.stem for path in EXAMPLES)
    assert "/extensions/rocm-ninodes/report.js" in server.call("/extensions")
