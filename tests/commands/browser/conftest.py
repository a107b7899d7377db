import shutil

import pytest
from places import lacks
from playwright import sync_api as playwright
from switch_server import OFF, SWITCH, serve_with_another_pack

from tools.environment import FRONTEND

from .editor import opened_editor

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="package")
def browser():
    if lacks("Chromium", CHROMIUM):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        off = ("gpu", "quic", "background-networking", "component-update", "sync")
        # Not by Playwright's routes, which hold up every request, and drop those of a page that is being left.
        only_local = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags = [*only_local, *(f"--disable-{name}" for name in off)]
        with driver.chromium.launch(executable_path=CHROMIUM, args=flags) as launched:
            playwright.expect.set_options(timeout=60_000)
            yield launched


@pytest.fixture(scope="package")
def server(_models, browser):
    with serve_with_another_pack("--front-end-root", str(FRONTEND)) as running:
        running.call(
            "/settings",
            {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": False, "Comfy.Minimap.Visible": False},
        )
        yield running


@pytest.fixture(scope="package")
def page(browser, server):
    """With the frontend that users have."""
    with opened_editor(browser, server) as opened:
        yield opened


@pytest.fixture
def switched(server):
    server.call(SWITCH, {**OFF, "on": True})
    yield
    server.call(SWITCH, OFF)
