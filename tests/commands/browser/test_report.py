"""The Report node, the notices and the banner of an error."""

import json
import re

import pytest
from places import ROOT
from playwright.sync_api import expect
from switch_server import CLIP, OFF, SWITCH, changed, fresh, wait_until, with_lora

from rocm_ninodes.workflows.building import node as api_node

from .editor import (
    BOX,
    PROMPT,
    TITLE,
    command,
    notice,
    open_prompt,
    open_workflow,
    pause,
    queue,
    shoot,
    wait_for_the_editor,
    wait_until_shown,
)

ON_TOP = """box => {
    const { x, y } = box.querySelector('p').getBoundingClientRect();
    return box.contains(document.elementFromPoint(x + 5, y + 5));
}"""


def wait_for_box(page, words):
    page.wait_for_function(f"words => {BOX}?.value.includes(words)", arg=words)


def titled(workflow, key, title):
    return workflow | {key: workflow[key] | {"_meta": {"title": title}}}


def test_a_queued_example_shows_progress_the_picture_and_the_report(page):
    text = (ROOT / "example_workflows" / "SDXL.json").read_text(encoding="utf-8")
    for real, seeded in (("sd_xl_base_1.0", "seeded_sd15"), ("1024, 1024", "64, 64"), ('"fixed", 25', '"fixed", 2')):
        text = text.replace(real, seeded)
    page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")
    open_workflow(page, json.loads(text))
    page.evaluate(
        "window.moved = new Set();"
        "app.api.addEventListener('progress', e => moved.add(app.graph.getNodeById(e.detail.node)?.type))"
    )
    queue(page)
    page.wait_for_function("app.graph.nodes.find(n => n.type == 'SaveImage').imgs?.[0]?.naturalWidth == 64")
    wait_for_box(page, "Decoded 1 picture at 64x64 pixels")
    shoot(page, "finished")
    assert page.evaluate("moved.has('NinodesKSampler') && moved.has('NinodesVAEDecode')")
    assert page.evaluate(f"{BOX}.scrollHeight <= {BOX}.clientHeight")
    assert "exact" not in page.evaluate("app.graphToPrompt().then(JSON.stringify)").replace("decode is exact", "")


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "Vue"])
def test_the_nodes_report_survives_a_tab_switch_an_undo_and_a_subgraph(page, vue):
    open_prompt(page, {**CLIP, "8": api_node("NinodesReport")}, f"lasting {vue}", vue)
    queue(page)
    wait_for_box(page, "No ROCm node ran")
    command(page, "Workspace.PreviousOpenedWorkflow")
    page.wait_for_function(
        "name => app.extensionManager.workflow.activeWorkflow.filename != name", arg=f"lasting {vue}"
    )
    command(page, "Workspace.NextOpenedWorkflow")
    wait_for_box(page, "No ROCm node ran")
    page.evaluate(
        "app.graph.nodes[0].title = 'changed';app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()"
    )
    command(page, "Comfy.Undo")
    page.wait_for_function("app.graph.nodes.length && app.graph.nodes[0].title != 'changed'")
    wait_for_box(page, "No ROCm node ran")
    if vue:
        text, frame = page.evaluate(
            f"[{BOX}, {BOX}.closest('[data-node-id]')].map(each => each.getBoundingClientRect().toJSON())"
        )
        assert frame["top"] < text["top"] < text["bottom"] <= frame["bottom"]
        assert frame["left"] <= text["left"] < text["right"] <= frame["right"]
    page.evaluate("app.canvas.selectItems([app.graph.nodes.find(n => n.type == 'NinodesReport')])")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    page.evaluate("() => { sessionStorage.clear(); return app.queuePrompt(0) }")
    page.evaluate("() => { const n = app.graph.nodes.find(n => n.subgraph); app.canvas.openSubgraph(n.subgraph, n) }")
    wait_for_box(page, "No ROCm node ran")
    command(page, "Comfy.Graph.ExitSubgraph")


def test_two_tabs_with_copies_of_one_workflow_each_show_their_own_report(page):
    open_prompt(page, {**CLIP, "8": api_node("NinodesReport")}, "first", False)
    queue(page)
    wait_for_box(page, "No ROCm node ran")
    page.evaluate("async () => { await app.loadGraphData(app.graph.serialize(), true, true, 'second') }")
    page.wait_for_function(f"{BOX}?.value === ''")
    page.evaluate("app.graph.getNodeById(4).widgets.find(each => each.name == 'length').value = 1")
    command(page, "RocmNinodes.ToRocm")
    queue(page)
    wait_for_box(page, "Decoded 1 picture")
    command(page, "Workspace.PreviousOpenedWorkflow")
    wait_for_box(page, "No ROCm node ran")


def test_a_notice_opens_the_report_whose_rows_show_their_nodes_and_leads_to_compare(page, switched):
    waits = {key: api_node("TheirWait", images=[source, 0], seconds=0.1) for key, source in (("8", "6"), ("9", "8"))}
    open_prompt(page, titled(changed(fresh(CLIP), "7", images=["9", 0]) | waits, "6", TITLE), "switched", False)
    page.evaluate("app.canvas.selectItems([5, 6].map(id => app.graph.getNodeById(id)))")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    page.evaluate("window.ids = new Set(); app.api.addEventListener('progress', e => ids.add(e.detail.node))")
    queue(page)
    expect(notice(page, "report")).to_contain_text("The picture is exact.")
    notice(page, "report").hover()  # which keeps it from expiring
    shoot(page, "notice")
    prompt = page.evaluate(PROMPT)
    assert {prompt[key]["class_type"] for key in page.evaluate("[...ids]")} >= {"KSampler", "VAEDecode"}
    assert "Ninodes" not in page.evaluate("JSON.stringify(app.graph.serialize())")

    notice(page, "report").get_by_text("Full report").click()
    dialog = page.locator(".ninodes-dialog[open]")
    expect(dialog.locator(".ninodes-verdict")).to_have_text("The picture is exact.")
    shoot(page, "full report")
    assert dialog.locator(".ninodes-bar").first.bounding_box()["width"] > 50
    assert len(re.findall(r"\d s\b", dialog.inner_text())) == dialog.locator(".ninodes-bar").count()
    dialog.locator(".ninodes-chart").get_by_text("TheirWait #9").click()
    wait_until_shown(page, "TheirWait")
    assert page.evaluate("String([...app.canvas.selectedItems][0].id)") == "9"

    command(page, "Workspace.PreviousOpenedWorkflow")
    command(page, "RocmNinodes.Report")
    dialog.locator(".ninodes-heading", has_text=TITLE).click()
    wait_until_shown(page, TITLE)
    assert not page.evaluate("window.hacked")
    command(page, "Comfy.Graph.ExitSubgraph")
    command(page, "Workspace.PreviousOpenedWorkflow")
    command(page, "RocmNinodes.Report")
    dialog.get_by_text("Compare with stock").click()
    expect(dialog).to_contain_text("runs the open workflow more than once")
    assert page.evaluate("app.extensionManager.workflow.activeWorkflow.filename") == "switched"
    page.keyboard.press("Escape")


def test_a_run_that_ends_while_the_page_is_away_is_reported_in_its_saved_workflow(page, server, switched):
    open_prompt(page, {**fresh(CLIP), "8": api_node("NinodesReport")}, "kept", False)
    queue(page)
    wait_for_box(page, "1 clip of 5 frames")
    page.evaluate(
        "store = app.extensionManager.workflow; store.renameWorkflow(store.activeWorkflow, 'workflows/a.json')"
    )
    page.evaluate("app.graph.getNodeById(4).widgets.find(each => each.name == 'length').value = 1")
    page.evaluate("store.activeWorkflow.changeTracker.checkState(); store.activeWorkflow.save().then(Boolean)")
    blocking = server.submit(changed(CLIP, "5", steps=9999))
    queue(page)
    pause(page, 600)  # the frontend stores its open tabs after a pause
    page.goto(f"{server.url}/rocm-ninodes/switch")
    server.call("/interrupt", {"prompt_id": blocking})
    wait_until(lambda: not any(server.call("/queue").values()))
    page.goto(server.url)
    wait_for_the_editor(page)
    wait_for_box(page, "Decoded 1 picture")
    command(page, "RocmNinodes.Report")
    expect(page.locator(".ninodes-dialog")).to_contain_text(re.compile("Reporta, .*Decoded 1 picture", re.DOTALL))
    page.keyboard.press("Escape")


def test_a_failure_stays_with_its_workflow_and_its_report_starts_with_the_node(page, server, switched):
    open_prompt(page, {**CLIP, "2": api_node("TheirEmptyLoader"), "8": api_node("NinodesReport")}, "no VAE", False)
    blocking = server.submit(changed(CLIP, "5", steps=9999))
    queue(page)
    open_prompt(page, CLIP, "another")
    server.call("/interrupt", {"prompt_id": blocking})
    banner = page.locator("#rocm-ninodes-error")
    expect(notice(page, "failure")).to_contain_text('no VAE"VAE Decode" failed: This checkpoint has no VAE')
    shoot(page, "error elsewhere")
    assert banner.count() == 0
    notice(page, "failure").get_by_text("Show the node").click()
    wait_until_shown(page, "VAE Decode")
    expect(banner).to_contain_text(re.compile('^This checkpoint has no VAE.*"VAE Decode" has stopped.*"no VAE"'))
    assert banner.evaluate(ON_TOP)
    shoot(page, "error")
    page.wait_for_function("""[...document.querySelectorAll('.ninodes-report')].some(
        box => box.value.startsWith('"VAE Decode" failed: This checkpoint has no VAE'))""")
    command(page, "Workspace.NextOpenedWorkflow")
    banner.wait_for(state="detached")
    command(page, "Workspace.PreviousOpenedWorkflow")
    banner.wait_for()

    server.call(SWITCH, OFF)
    with page.expect_response("**/rocm-ninodes/report/*"):
        queue(page)
    page.wait_for_function("!sessionStorage.getItem('rocm-ninodes.last-run').includes('has no VAE')")
    assert banner.count() == 0, "an error of stock's own gets none"


def test_a_lora_that_changes_nothing_is_named_while_the_run_can_be_cancelled(page, server, switched):
    workflow = with_lora(server, changed(CLIP, "5", steps=9999), "for SD", strangers="abc", key="8")
    open_prompt(page, titled(workflow, "8", TITLE), "wrong LoRA", False)
    queue(page)
    fault = notice(page, "fault")
    expect(fault).to_contain_text(f'A LoRA in "{TITLE}" changed nothing')
    fault.get_by_text("Show the node").click()
    wait_until_shown(page, TITLE)
    shoot(page, "LoRA")
    fault.get_by_text("Cancel the run").click()
    fault.get_by_text("Cancel the run").wait_for(state="detached")
    assert not any(server.call("/queue").values())
    command(page, "RocmNinodes.Report")
    expect(page.locator(".ninodes-dialog")).to_contain_text(
        re.compile("was cancelled. A LoRA.*logged 6 warnings", re.DOTALL)
    )
    shoot(page, "LoRA, report")
    page.keyboard.press("Escape")
    assert not page.evaluate("window.hacked")


def test_the_setting_for_forecast_steps_and_the_node_get_the_same_notice(page, server):
    def noticed(workflow, name):
        open_prompt(page, workflow, name)
        queue(page)
        text = notice(page, "report").inner_text()
        shoot(page, name)
        return text

    drafts = changed(CLIP, "5", steps=12, sampler_name="euler_ancestral")
    placed = changed(drafts, "5", model=["8", 0]) | {"8": api_node("NinodesForecastSteps", model=["1", 0], speed=2.5)}
    (advice,) = re.findall(r"It did nothing, because .*? Use euler", noticed(placed, "forecast node"))
    for name, value in (("Forecast", True), ("ForecastSpeed", 2.5)):
        with page.expect_response("**/rocm-ninodes/switch"):
            page.evaluate(
                "([id, value]) => app.extensionManager.setting.set(id, value)",
                [f"RocmNinodes.{name}", value],
            )
    assert advice in noticed(drafts, "forecast setting")
    text = noticed(changed(drafts, "5", sampler_name="euler"), "forecast steps")
    assert "The picture is approximate, because of the setting for forecast steps. The model ran on 4 of 12" in text
    assert server.call(SWITCH, {"forecast": False})["speed"] == 2.5
