"""What a user does in the editor."""

import json
import re
from contextlib import contextmanager

from places import WORK

from rocm_ninodes.workflows.building import node

TITLE = "<img src=x onerror=window.hacked=1>"
PROMPT = "app.graphToPrompt().then(each => each.output)"
BOX = "[...document.querySelectorAll('.ninodes-report')].find(each => each.checkVisibility())"
NODES = """app.graph.nodes.map(n => ({
    id: n.id, type: n.type, known: !!n.constructor.nodeData, widgets: (n.widgets ?? []).map(w => [w.name, w.value])
}))"""


@contextmanager
def opened_editor(browser, server, frontend=None):
    """With `frontend`, the editor's own files come from that folder, which spares a second server."""

    def file_of(url):
        return frontend / (re.split("[?#]", url.removeprefix(server.url))[0].strip("/") or "index.html")

    with browser.new_context(viewport={"width": 1500, "height": 900}) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("dialog", lambda dialog: dialog.accept())
        if frontend:
            context.grant_permissions(["local-network-access"])  # for its websocket, as the page is not the server's
            page.route(
                lambda url: url.startswith(server.url) and file_of(url).is_file(),
                lambda route: route.fulfill(path=file_of(route.request.url)),
            )
        page.goto(server.url)
        wait_for_the_editor(page)
        yield page


def wait_for_the_editor(page):
    page.wait_for_function(
        "window.app?.graph && window.LiteGraph?.registered_node_types.NinodesReport"
        " && !document.querySelector('#splash-loader')"
    )


def shoot(page, name):
    page.screenshot(path=WORK / "screenshots" / page.evaluate("__COMFYUI_FRONTEND_VERSION__") / f"{name}.png")


def open_workflow(page, workflow, keep_errors=False, as_template=False):
    options = {"openSource": "template"} if as_template else {}
    page.evaluate(
        "([graph, options]) => app.loadGraphData(graph, true, true, null, options).then(Boolean)", [workflow, options]
    )
    if not keep_errors:
        page.keyboard.press("Escape")
    return {int(each["id"]): each for each in page.evaluate(NODES)}


def command(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)


def pause(page, milliseconds):
    """On the page's own clock, so that its earlier timers and frames have run however busy the machine is."""
    page.evaluate("time => new Promise(done => setTimeout(() => requestAnimationFrame(done), time))", milliseconds)


def open_prompt(page, prompt, name, vue=None):
    """As a file in the API format, in a tab of its own."""
    if vue is not None:
        page.evaluate("vue => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', vue)", vue)
    page.evaluate("toast = app.extensionManager.toast; (toast.dismissAll ?? toast.removeAll)()")
    page.evaluate("document.querySelector('#ninodes-notices').replaceChildren()")
    page.evaluate("([text, name]) => app.handleFile(new File([text], name))", [json.dumps(prompt), f"{name}.json"])
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)
    page.evaluate("app.canvas.ds.scale = 0.7; app.canvas.ds.offset = [100, 100]")  # whatever the last test looked at


def without_titles(prompt):
    return {key: node(each["class_type"], **each["inputs"]) for key, each in prompt.items()}


def queue(page):
    page.evaluate("app.queuePrompt(0)")


def notice(page, kind):
    return page.locator(f".ninodes-notice[data-kind^='{kind}']")


def wait_until_shown(page, title):
    """Until the node with this title is selected, and lies in the middle of the window."""
    page.wait_for_function(
        """title => {
            const [node] = app.canvas.selectedItems;
            if (node?.title != title || node.graph != app.canvas.graph) return false;
            const [x, y] = app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + node.size[1] / 2]);
            return Math.hypot(x - innerWidth / 2, y - innerHeight / 2) < 100;
        }""",
        arg=title,
    )
