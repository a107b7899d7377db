"""The real frontend in headless Chromium. Screenshots go to .work/screenshots."""

import json
import shutil

import pytest
from places import COMFYUI, MODELS, ROOT, WORK, lacks
from playwright import sync_api as playwright

from rocm_ninodes.bench.cases import image_workflow
from rocm_ninodes.bench.forecasting import with_forecast
from rocm_ninodes.host.server import Host, serve

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(lacks("Chromium", CHROMIUM), reason="needs Chromium")
EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))
NODES = """app.graph.nodes.map(n => ({
    id: n.id, type: n.type, known: !!n.constructor.nodeData, widgets: (n.widgets ?? []).map(w => [w.name, w.value])
}))"""

REPORT = """[...document.querySelectorAll('textarea')].find(
    e => e.readOnly && e.checkVisibility() && e.value.includes('decode to 1 x 256x256'))"""


@pytest.fixture(scope="module")
def server(_models):
    with serve(Host(COMFYUI, flags=["--cpu"], environment={"ROCM_NINODES_PROFILE": "gfx1151"}), [MODELS]) as running:
        running.call(
            "/settings",
            {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": False, "Comfy.Minimap.Visible": False},
        )
        yield running


@pytest.fixture(scope="module")
def page(server):
    with playwright.sync_playwright() as driver:
        off = ("gpu", "quic", "background-networking", "component-update", "sync")
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[f"--disable-{name}" for name in off])
        page = browser.new_page(viewport={"width": 1700, "height": 950})
        page.set_default_timeout(60_000)
        page.on("dialog", lambda dialog: dialog.accept())
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function(
            "window.app?.graph && window.LiteGraph?.registered_node_types.NinodesReport"
            " && !document.querySelector('#splash-loader')"
        )
        yield page
        browser.close()


def shoot(page, name):
    page.screenshot(path=WORK / "screenshots" / f"{name}.png")


def open_workflow(page, workflow, keep_errors=False):
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)
    if not keep_errors:
        page.keyboard.press("Escape")
    return {int(each["id"]): each for each in page.evaluate(NODES)}


def command(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)


def test_our_nodes_are_found_by_a_problem(page):
    open_workflow(page, {"nodes": [], "links": [], "version": 0.4})
    page.mouse.dblclick(800, 500)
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
    shoot(page, "search")
    page.keyboard.press("Escape")


def test_an_example_offers_its_models_and_a_node_its_help(page):
    open_workflow(page, json.loads((ROOT / "example_workflows" / "WAN 320x320x17.json").read_bytes()), keep_errors=True)
    page.get_by_test_id("error-overlay-see-errors").click()
    playwright.expect(page.get_by_test_id("missing-model-download")).to_have_count(3, timeout=60_000)
    shoot(page, "missing models")
    page.evaluate("app.canvas.selectItems([app.graph.nodes.find(n => n.type == 'NinodesVAEDecode')])")
    page.get_by_test_id("panel-tab-info").click()
    page.locator(".node-help-content").get_by_text("Which precision").wait_for()
    shoot(page, "help")


def test_replace_all_keeps_the_precision_and_gives_a_graph_that_runs(page):
    workflow = json.loads((ROOT / "example_workflows" / "SDXL.json").read_bytes())
    nodes = {each["type"]: each for each in workflow["nodes"]}
    sampler, decode = nodes["NinodesKSampler"], nodes["NinodesVAEDecode"]
    sampler.update(type="ROCMOptimizedKSampler", widgets_values=[*sampler["widgets_values"][:7], False, "fp32", True])
    decode.update(type="ROCMOptimizedVAEDecodeV2", widgets_values=[768, 96, True, "auto"])
    lora = {**sampler, "id": 50, "type": "ROCMLoRALoader", "widgets_values": ["a.safetensors", 0.5, 1], "order": 3}
    lora["inputs"] = [{"name": "model", "type": "MODEL", "link": 3}, {"name": "clip", "type": "CLIP", "link": None}]
    lora["outputs"] = [{"name": "MODEL", "type": "MODEL", "links": [50]}, {"name": "CLIP", "type": "CLIP", "links": []}]
    sampler["inputs"] = [{**sampler["inputs"][0], "link": 50}, *sampler["inputs"][1:]]
    next(link for link in workflow["links"] if link[0] == 3)[3] = 50
    workflow["nodes"].append(lora), workflow["links"].append([50, 50, 0, sampler["id"], 0, "MODEL"])
    open_workflow(page, {**workflow, "last_node_id": 50, "last_link_id": 50}, keep_errors=True)
    replace = page.get_by_role("button", name="Replace All", exact=True)
    page.get_by_test_id("error-overlay-see-errors").or_(replace).first.wait_for()
    if not replace.is_visible():
        page.get_by_test_id("error-overlay-see-errors").click()
    replace.click()
    page.wait_for_function("app.graph.nodes.some(n => n.type == 'NinodesVAEDecode')")
    prompt = page.evaluate("app.graphToPrompt().then(each => each.output)")
    shoot(page, "replaced")
    assert prompt["50"]["inputs"] == {"model": ["1", 0], "lora_name": "a.safetensors", "strength_model": 0.5}
    assert prompt["50"]["class_type"] == "LoraLoaderModelOnly"
    sampler, decode = (prompt[str(each["id"])]["inputs"] for each in (sampler, decode))
    assert (sampler["precision"], sampler["model"], sampler["steps"]) == ("fp32", ["50", 0], 25)
    assert (decode["precision"], decode["tile_size"]) == ("auto", 768)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_opens_with_no_missing_node_or_shifted_value(page, server, path):
    saved, known = json.loads(path.read_bytes()), server.call("/object_info")
    opened = open_workflow(page, saved)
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
            elif (kind == "COMBO" or isinstance(kind, list)) and not str(value).endswith(".safetensors"):
                assert value in options.get("options", kind), name


def test_the_examples_and_help_pages_are_served(server):
    assert sorted(server.call("/workflow_templates")["rocm-ninodes"]) == sorted(path.stem for path in EXAMPLES)
    assert "/extensions/rocm-ninodes/report.js" in server.call("/extensions")


def test_a_queued_example_shows_progress_the_picture_and_the_report(page):
    text = (ROOT / "example_workflows" / "SDXL.json").read_text(encoding="utf-8")
    for real, seeded in (("sd_xl_base_1.0", "seeded_sd15"), ("1024, 1024", "256, 256"), ('"fixed", 25', '"fixed", 3')):
        text = text.replace(real, seeded)
    open_workflow(page, json.loads(text))
    page.evaluate(
        "window.moved = new Set();"
        "app.api.addEventListener('progress', e => moved.add(app.graph.getNodeById(e.detail.node).type))"
    )
    page.evaluate("app.queuePrompt(0)")
    page.wait_for_function("moved.has('NinodesVAEDecode')")
    shoot(page, "progress")
    page.wait_for_function("app.graph.nodes.find(n => n.type == 'SaveImage').imgs?.[0]?.naturalWidth == 256")
    page.wait_for_function(REPORT)
    shoot(page, "finished")
    assert page.evaluate("moved.has('NinodesKSampler')")
    assert page.evaluate(f"{REPORT}.scrollHeight <= {REPORT}.clientHeight")
    assert "exact" not in page.evaluate("app.graphToPrompt().then(JSON.stringify)").replace("decode is exact", "")


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "Vue"])
def test_that_report_survives_a_tab_switch_an_undo_a_reload_and_a_subgraph(page, vue):
    def shown():
        page.wait_for_function(REPORT, timeout=30_000)

    page.evaluate("vue => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', vue)", vue)
    shown()
    command(page, "Workspace.PreviousOpenedWorkflow")
    page.wait_for_function(f"!{REPORT}")
    command(page, "Workspace.NextOpenedWorkflow")
    shown()
    page.evaluate(
        "title => { app.graph.nodes[0].title = title;"
        " app.extensionManager.workflow.activeWorkflow.changeTracker.checkState() }",
        f"changed {vue}",
    )
    command(page, "Comfy.Undo")
    page.wait_for_function(f"app.graph.nodes.length && app.graph.nodes[0].title != 'changed {vue}'")
    shown()
    page.wait_for_timeout(1500)  # the frontend stores its draft after a pause
    page.reload()
    shown()
    shoot(page, f"report, Vue {vue}")
    page.evaluate("app.canvas.selectItems([app.graph.nodes.find(n => n.type == 'NinodesReport')])")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    page.evaluate("() => { sessionStorage.clear(); return app.queuePrompt(0) }")
    page.evaluate("() => { const n = app.graph.nodes.find(n => n.subgraph); app.canvas.openSubgraph(n.subgraph, n) }")
    page.wait_for_function(f"{REPORT}?.value.includes('from its cache')", timeout=30_000)
    command(page, "Comfy.Graph.ExitSubgraph")
    page.evaluate(
        "() => { app.graph.unpackSubgraph(app.graph.nodes.find(n => n.subgraph)); return app.queuePrompt(0) }"
    )


def test_a_forecast_tells_the_user_how_it_went(page, server):
    stock = image_workflow("seeded_flux_narrow.safetensors", 32, 10)
    workflow = {**with_forecast(stock, 2), "show": {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}}}
    server.call("/prompt", {"prompt": workflow, "client_id": page.evaluate("app.api.clientId")})
    page.get_by_text("The model ran on 5 of 10 steps").wait_for()
    shoot(page, "forecast")
    assert "ROCm Forecast Steps (approximate)" in page.locator(".p-toast-message-info").inner_text()
