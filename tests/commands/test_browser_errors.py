"""What the user reads first when one of our nodes fails, in the real frontend."""

import shutil

import pytest
from places import COMFYUI, WORK, lacks
from playwright import sync_api as playwright

from rocm_ninodes.host.server import Host, serve

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(lacks("Chromium", CHROMIUM), reason="needs Chromium")
ON_TOP = """box => {
    const { x, y } = box.querySelector('p').getBoundingClientRect();
    return box.contains(document.elementFromPoint(x + 5, y + 5));
}"""


def test_our_sentence_is_above_comfyuis_own_report_and_only_ours(tmp_path):
    (tmp_path / "vae").mkdir()
    (tmp_path / "vae" / "page.safetensors").write_bytes(b"<html>Sign in")
    with serve(Host(COMFYUI, flags=["--cpu"]), [tmp_path]) as server, playwright.sync_playwright() as driver:
        server.call("/settings", {"Comfy.TutorialCompleted": True})
        off = ("gpu", "quic", "background-networking", "component-update", "sync")
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[f"--disable-{name}" for name in off])
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function("window.app?.api.clientId && !document.querySelector('#splash-loader')")
        page.evaluate("app.api.addEventListener('execution_error', () => { window.failed = true })")

        def fail(loader, errors_tab):
            page.evaluate("window.failed = false")
            page.evaluate(
                "on => app.extensionManager.setting.set('Comfy.RightSidePanel.ShowErrorsTab', on)", errors_tab
            )
            workflow = {
                "1": {"class_type": loader, "inputs": {"vae_name": "page.safetensors"}},
                "2": {"class_type": "PreviewAny", "inputs": {"source": ["1", 0]}},
            }
            server.call("/prompt", {"prompt": workflow, "client_id": page.evaluate("app.api.clientId")})
            page.wait_for_function("window.failed")

        banner = page.locator("#rocm-ninodes-error")
        for errors_tab in (True, False):
            fail("NinodesVAELoader", errors_tab)
            (page.get_by_test_id("error-overlay") if errors_tab else page.locator(".comfy-error-report")).wait_for()
            assert banner.inner_text().startswith("page.safetensors is an HTML or XML page, not a model.")
            assert "ROCm Load VAE" in banner.inner_text()
            assert banner.evaluate(ON_TOP)
            page.screenshot(path=WORK / "screenshots" / f"error, tab {errors_tab}.png")
        banner.get_by_text("Close").click()
        assert banner.count() == 0
        fail("VAELoader", True)
        assert banner.count() == 0
        browser.close()
