"""The real frontend in headless Chromium. Screenshots go to .work/screenshots."""

import json
import re
import shutil

import pytest
from places import COMFYUI, ROOT, WORK, lacks
from playwright import sync_api as playwright
from switch_server import CLIP, changed, serve_with_another_pack, wait_until

from rocm_ninodes.bench.forecasting import with_forecast
from rocm_ninodes.bench.workflows import image_workflow
from rocm_ninodes.workflows.building import node as api_node

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(lacks("Chromium", CHROMIUM), reason="needs Chromium")
EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))
NODES = """app.graph.nodes.map(n => ({
    id: n.id, type: n.type, known: !!n.constructor.nodeData, widgets: (n.widgets ?? []).map(w => [w.name, w.value])
}))"""
ON_TOP = """box => {
    const { x, y } = box.querySelector('p').getBoundingClientRect();
    return box.contains(document.elementFromPoint(x + 5, y + 5));
}"""
REPORT = """[...document.querySelectorAll('textarea')].find(
    e => e.readOnly && e.checkVisibility() && e.value.includes('Decoded 1 picture at 256x256 pixels'))"""


@pytest.fixture(scope="module")
def server(_models):
    with serve_with_another_pack() as running:
        running.call(
            "/settings",
            {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": False, "Comfy.Minimap.Visible": False},
        )
        yield running


@pytest.fixture(scope="module")
def page(server):
    with playwright.sync_playwright() as driver:
        off = ("gpu", "quic", "background-networking", "component-update", "sync")
        # Not by Playwright's routes, which hold up every request, and drop those of a page that is being left.
        only_local = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags = [*only_local, *(f"--disable-{name}" for name in off)]
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=flags)
        page = browser.new_page(viewport={"width": 1700, "height": 950})
        page.set_default_timeout(60_000)
        page.on("dialog", lambda dialog: dialog.accept())
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto(server.url)
        wait_for_the_editor(page)
        yield page
        browser.close()


def wait_for_the_editor(page):
    page.wait_for_function(
        "window.app?.graph && window.LiteGraph?.registered_node_types.NinodesReport"
        " && !document.querySelector('#splash-loader')"
    )


def shoot(page, name):
    page.screenshot(path=WORK / "screenshots" / f"{name}.png")


def open_workflow(page, workflow, keep_errors=False):
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)
    if not keep_errors:
        page.keyboard.press("Escape")
    return {int(each["id"]): each for each in page.evaluate(NODES)}


def command(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)


def pause(page, milliseconds):
    """On the page's own clock, so that its earlier timers and frames have run however busy the machine is."""
    page.evaluate("time => new Promise(done => setTimeout(() => requestAnimationFrame(done), time))", milliseconds)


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


def test_a_workflow_of_the_earlier_pack_opens_with_its_precision_and_without_its_monitor(page):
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
    monitor = {"id": 51, "type": "ROCMVAEPerformanceMonitor", "pos": [0, 0], "size": [200, 90], "widgets_values": [9]}
    opened = open_workflow(page, {**workflow, "nodes": [*workflow["nodes"], monitor], "last_node_id": 51})
    assert all(each["known"] or each["type"].endswith("Note") for each in opened.values())
    assert 51 not in opened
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
            elif (kind == "COMBO" or isinstance(kind, list)) and not str(value).endswith((".safetensors", ".png")):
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
    pause(page, 1500)  # the frontend stores its draft after a pause
    page.reload()
    shown()
    shoot(page, f"report, Vue {vue}")
    if vue:
        text, frame = page.evaluate(
            f"[{REPORT}, {REPORT}.closest('[data-node-id]')].map(each => each.getBoundingClientRect().toJSON())"
        )
        assert frame["top"] < text["top"] < text["bottom"] <= frame["bottom"]
        assert frame["left"] <= text["left"] < text["right"] <= frame["right"]
    page.evaluate("app.canvas.selectItems([app.graph.nodes.find(n => n.type == 'NinodesReport')])")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    page.evaluate("() => { sessionStorage.clear(); return app.queuePrompt(0) }")
    page.evaluate("() => { const n = app.graph.nodes.find(n => n.subgraph); app.canvas.openSubgraph(n.subgraph, n) }")
    page.wait_for_function(f"{REPORT}?.value.includes('kept by ComfyUI')", timeout=30_000)
    command(page, "Comfy.Graph.ExitSubgraph")
    page.evaluate(
        "() => { app.graph.unpackSubgraph(app.graph.nodes.find(n => n.subgraph)); return app.queuePrompt(0) }"
    )


def test_a_forecast_tells_the_user_how_it_went(page, server):
    stock = image_workflow("seeded_flux_narrow.safetensors", 32, 10)
    workflow = {**with_forecast(stock, 2), "show": {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}}}
    server.call("/prompt", {"prompt": workflow, "client_id": page.evaluate("app.api.clientId")})
    toast = page.locator(".p-toast-message-info", has_text="The model ran on 5 of 10 steps")
    assert "ROCm Forecast Steps (approximate)" in toast.inner_text()
    shoot(page, "forecast")


TITLE = "<img src=x onerror=window.hacked=1>"
PROMPT = "app.graphToPrompt().then(each => each.output)"
renderers = pytest.mark.parametrize("vue", [False, True], ids=["canvas", "Vue"])


def open_prompt(page, prompt, name, vue=None):
    """As a file in the API format, in a tab of its own."""
    if vue is not None:
        page.evaluate("vue => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', vue)", vue)
    page.evaluate("app.extensionManager.toast.removeAll()")
    page.evaluate("([text, name]) => app.handleFile(new File([text], name))", [json.dumps(prompt), f"{name}.json"])
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)


def without_titles(prompt):
    return {key: api_node(each["class_type"], **each["inputs"]) for key, each in prompt.items()}


def test_a_file_of_the_earlier_pack_in_the_api_format_opens_and_runs(page):
    old = api_node(
        "ROCMOptimizedVAEDecodeV2Phase3", **CLIP["6"]["inputs"], tile_size=768, overlap=96, precision_mode="fp32"
    )
    monitor = {
        "20": api_node("ROCMVAEPerformanceMonitor", vae=["2", 0]),
        "21": api_node("PreviewAny", source=["20", 0]),
    }
    open_prompt(page, {**CLIP, "6": old, **monitor}, "old", False)
    toast = page.locator(".p-toast-message-info", has_text="earlier rocm-ninodes").last.inner_text()
    assert ("is now ROCm VAE Decode" in toast, toast.count("is removed"), page.get_by_text("Missing Node").count()) == (
        True,
        2,
        0,
    )
    expected = api_node("NinodesVAEDecode", **CLIP["6"]["inputs"], precision="fp32", tile_size=768)
    assert without_titles(page.evaluate(PROMPT)) == {**CLIP, "6": expected}
    open_workflow(page, page.evaluate("app.graph.serialize()"))
    assert without_titles(page.evaluate(PROMPT))["6"] == expected
    page.evaluate("app.queuePrompt(0)")
    page.wait_for_function("app.nodeOutputs[7]?.images.length == 5")


def test_two_tabs_with_copies_of_one_workflow_each_show_their_own_report(page):
    text = "[...document.querySelectorAll('.ninodes-report')].find(each => each.checkVisibility())?.value"
    open_prompt(page, {**CLIP, "8": api_node("NinodesReport")}, "first")
    page.evaluate("app.queuePrompt(0)")
    page.wait_for_function(f"{text}?.includes('No ROCm node ran')")
    page.evaluate("app.loadGraphData(app.graph.serialize(), true, true, 'second')")
    page.wait_for_function(f"{text} === ''")
    page.evaluate("app.graph.getNodeById(4).widgets.find(each => each.name == 'length').value = 1")
    command(page, "RocmNinodes.ToRocm")
    page.evaluate("app.queuePrompt(0)")
    page.wait_for_function(f"{text}?.includes('Decoded 1 picture')")
    command(page, "Workspace.PreviousOpenedWorkflow")
    page.wait_for_function(f"{text}?.includes('No ROCm node ran')")


def test_a_run_that_fails_replaces_the_report(page):
    open_prompt(page, {**CLIP, "2": api_node("TheirEmptyLoader"), "8": api_node("NinodesReport")}, "failing")
    page.evaluate("app.graph.getNodeById(6).connect(0, app.graph.getNodeById(8), 0) && app.queuePrompt(0)")
    page.wait_for_function("document.querySelector('.ninodes-report')?.value.includes('did not finish')")


def test_the_toggle_in_settings_turns_the_switch_on_for_the_server(page, server):
    command(page, "Comfy.ShowSettingsDialog")
    page.get_by_role("dialog").get_by_text("ROCm Ninodes", exact=True).first.click()
    with page.expect_response("**/rocm-ninodes/switch"):
        page.locator("[data-setting-id='RocmNinodes.Switch'] [role=switch]").click()
    shoot(page, "settings")
    page.keyboard.press("Escape")
    assert server.call("/rocm-ninodes/switch")["on"]
    server.call("/rocm-ninodes/switch", {"on": False})
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    page.wait_for_function("app.extensionManager.setting.get('RocmNinodes.Switch') === false")


@pytest.fixture
def switched(server):
    server.call("/rocm-ninodes/switch", {"on": True})
    yield
    server.call("/rocm-ninodes/switch", {"on": False})


@renderers
def test_with_the_switch_a_subgraph_stays_stock_and_a_notice_opens_the_report(page, switched, vue):
    workflow = {**changed(CLIP, "5", seed=20 + vue), "6": {**CLIP["6"], "_meta": {"title": TITLE}}}
    open_prompt(page, workflow, f"switched {vue}", vue)
    page.evaluate("app.canvas.selectItems([5, 6].map(id => app.graph.getNodeById(id)))")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    page.evaluate("window.moved = new Set(); app.api.addEventListener('progress', e => moved.add(e.detail.node))")
    page.evaluate("app.queuePrompt(0)")
    notice = page.locator(".ninodes-notice")
    playwright.expect(notice).to_contain_text("The picture is exact.", timeout=60_000)
    notice.hover()  # which keeps it from expiring
    shoot(page, f"notice, Vue {vue}")
    prompt = page.evaluate(PROMPT)
    assert {prompt[key]["class_type"] for key in page.evaluate("[...moved]")} >= {"KSampler", "VAEDecode"}
    assert "Ninodes" not in page.evaluate("JSON.stringify(app.graph.serialize())")
    notice.get_by_text("Full report").click()
    page.evaluate("document.querySelector('.ninodes-notice')?.remove()")  # or the next test may take it for its own
    playwright.expect(page.locator(".ninodes-dialog pre")).to_contain_text(f"{TITLE}: ")
    playwright.expect(page.locator(".ninodes-chart")).to_contain_text(re.compile(r"s, \d+%"))
    assert page.locator(".ninodes-bar").first.bounding_box()["width"] > 50
    shoot(page, f"full report, Vue {vue}")
    page.keyboard.press("Escape")
    page.locator(".ninodes-dialog").wait_for(state="detached")
    assert not page.evaluate("window.hacked")


def test_the_last_report_has_its_workflow_and_time_after_a_reload_and_after_a_failed_run(page, switched):
    def last_report(*words):
        command(page, "RocmNinodes.Report")
        for part in words:
            playwright.expect(page.locator(".ninodes-dialog")).to_contain_text(part)
        page.keyboard.press("Escape")

    open_prompt(page, {**changed(CLIP, "5", seed=31), "8": api_node("NinodesReport")}, "kept", False)
    page.evaluate("app.queuePrompt(0)")
    page.locator(".ninodes-notice").wait_for()
    page.evaluate(
        "store = app.extensionManager.workflow; store.renameWorkflow(store.activeWorkflow, 'workflows/a.json')"
    )
    page.evaluate("app.extensionManager.workflow.activeWorkflow.save()")
    command(page, "Workspace.PreviousOpenedWorkflow"), command(page, "Workspace.NextOpenedWorkflow")
    page.wait_for_function("document.querySelector('.ninodes-report')?.value.includes('Decoded')")
    pause(page, 1500), page.reload()
    page.wait_for_function("document.querySelector('.ninodes-report')?.value.includes('Decoded')")
    last_report("kept, ", "The picture is exact")
    open_prompt(page, {**CLIP, "2": api_node("TheirEmptyLoader")}, "no VAE")
    with page.expect_response("**/rocm-ninodes/report/*"):
        page.evaluate("app.queuePrompt(0)")
    banner = page.locator("#rocm-ninodes-error")
    assert banner.inner_text().startswith("This checkpoint has no VAE")
    assert banner.evaluate(ON_TOP)
    shoot(page, "error"), page.keyboard.press("Escape")
    last_report("no VAE, ", "The run did not finish")
    open_prompt(page, CLIP, "another")
    banner.wait_for(state="detached")


def test_an_error_of_stocks_own_gets_no_banner(page):
    open_prompt(page, {**CLIP, "2": api_node("TheirEmptyLoader")}, "stock fails")
    page.evaluate("app.queuePrompt(0)")
    page.get_by_test_id("error-overlay").wait_for()
    assert page.locator("#rocm-ninodes-error").count() == 0


def test_the_setting_for_forecast_steps_makes_the_notice_say_approximate(page, server):
    for name, value in (("Forecast", True), ("ForecastSpeed", 2.5)):
        with page.expect_response("**/rocm-ninodes/switch"):
            page.evaluate(
                "([id, value]) => app.extensionManager.setting.set(id, value)", [f"RocmNinodes.{name}", value]
            )
    open_prompt(page, changed(CLIP, "5", steps=10), "drafts")
    page.evaluate("app.queuePrompt(0)")
    playwright.expect(page.locator(".ninodes-notice")).to_contain_text("The picture is approximate", timeout=60_000)
    assert server.call("/rocm-ninodes/switch", {"forecast": False})["speed"] == 2.5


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


@renderers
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
    shoot(page, f"twin, Vue {vue}")
    choose("Swap for stock's node")
    wait_for("UNETLoader", "KSampler", "VAEDecode")
    command(page, "RocmNinodes.ToRocm")
    wait_for("NinodesUNETLoader", "NinodesKSampler", "NinodesVAEDecode")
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


@renderers
def test_compare_warns_first_shows_both_clips_and_copies_nothing_private(page, vue):
    open_prompt(page, {**CLIP, "6": {**CLIP["6"], "_meta": {"title": TITLE}}}, f"compared {vue}", vue)
    command(page, "RocmNinodes.Compare")
    dialog = page.locator(".ninodes-dialog")
    playwright.expect(dialog).to_contain_text("runs the open workflow more than once")
    shoot(page, "compare, before")
    dialog.get_by_text("Quick: 4 runs").click()
    playwright.expect(dialog.locator(".ninodes-verdict")).to_contain_text("same picture", timeout=60_000)
    page.wait_for_function("[...document.querySelectorAll('.ninodes-pair img')].filter(e => e.naturalWidth == 48)[1]")
    assert dialog.locator("td:first-child").all_inner_texts() == ["KSampler", TITLE, "All timed nodes"]
    shoot(page, f"compare, Vue {vue}")
    dialog.get_by_text("Copy as text").click()
    dialog.get_by_text("Copied").wait_for()
    text = page.evaluate("navigator.clipboard.readText()")
    assert ("VAEDecode" in text, "secret" in text, TITLE in text, page.evaluate("!!window.hacked")) == (
        True,
        *[False] * 3,
    )
    dialog.get_by_text("Close").click()
    dialog.wait_for(state="detached")


@pytest.mark.parametrize("how", ["Cancel", "reload"])
def test_cancel_or_a_reload_ends_a_comparison_and_empties_the_queue(page, server, how):
    open_prompt(page, changed(CLIP, "5", steps=9999), f"ended by {how}", False)
    command(page, "RocmNinodes.Compare")
    page.get_by_text("Careful: 8 runs").click()
    page.get_by_text("Run 1 of 8: Stock, warming up.").wait_for()
    page.reload() if how == "reload" else page.locator(".ninodes-dialog").get_by_text("Cancel").click()
    wait_until(lambda: not any(server.call("/queue").values()))
    wait_for_the_editor(page)


def test_the_menu_runs_the_self_test_with_progress_and_saves_its_page(page, server):
    command(page, "RocmNinodes.Selftest")
    page.get_by_role("button", name="Start", exact=True).click()
    playwright.expect(page.locator(".ninodes-dialog")).to_contain_text("checks are done", timeout=120_000)
    playwright.expect(page.locator(".ninodes-verdict")).to_contain_text("No GPU was tested", timeout=300_000)
    page.get_by_text("The figures").click()
    shoot(page, "self-test")
    assert page.locator(".ninodes-figures").text_content() == (
        server.folder / "output" / "ninodes-selftest.md"
    ).read_text("utf-8")
    page.keyboard.press("Escape")
