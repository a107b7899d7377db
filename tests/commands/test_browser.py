"""The real frontend in headless Chromium. Screenshots go to .work/screenshots."""

import json
import shutil

import pytest
from places import COMFYUI, MODELS, ROOT, WORK, lacks
from playwright import sync_api as playwright

from rocm_ninodes.bench.cases import image_workflow
from rocm_ninodes.bench.forecasting import with_forecast
from rocm_ninodes.server import Host, serve

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(lacks("Chromium", CHROMIUM), reason="needs Chromium")
EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))
NODES = """app.graph.nodes.map(n => ({
    id: n.id, type: n.type, known: !!n.constructor.nodeData, widgets: (n.widgets ?? []).map(w => [w.name, w.value])
}))"""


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
        page.set_default_timeout(120_000)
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


def open_workflow(page, workflow):
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)
    page.keyboard.press("Escape")
    return {int(each["id"]): each for each in page.evaluate(NODES)}


def test_our_nodes_are_found_by_an_alias(page):
    open_workflow(page, {"nodes": [], "links": [], "version": 0.4})
    page.mouse.dblclick(800, 500)
    page.locator("[role=dialog] input").first.fill("strix halo")
    for title in ("ROCm VAE Decode", "ROCm KSampler", "ROCm Load Checkpoint"):
        page.get_by_text(title, exact=True).first.wait_for()
    shoot(page, "search")
    page.keyboard.press("Escape")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_opens_with_no_missing_node_or_shifted_value(page, server, path):
    saved, known = json.loads(path.read_bytes()), server.call("/object_info")
    opened = open_workflow(page, saved)
    shoot(page, path.stem)
    for node in (each for each in saved["nodes"] if each["type"] != "Note"):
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
    page.wait_for_function(
        "[...document.querySelectorAll('.ninodes-report')].some(e => e.value.includes('decode to 1 x 256x256'))"
    )
    shoot(page, "finished")
    assert page.evaluate("moved.has('NinodesKSampler')")


def test_a_forecast_tells_the_user_how_it_went(page, server):
    stock = image_workflow("seeded_flux_narrow.safetensors", 32, 10)
    workflow = {**with_forecast(stock, 2), "show": {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}}}
    server.call("/prompt", {"prompt": workflow, "client_id": page.evaluate("app.api.clientId")})
    page.get_by_text("The model ran on 5 of 10 steps").wait_for()
    shoot(page, "forecast")
    assert "ROCm Forecast Steps (approximate)" in page.locator(".p-toast-message-info").inner_text()
