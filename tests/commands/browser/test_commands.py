"""Settings, Compare with stock and the self-test."""

import pytest
from playwright.sync_api import expect
from switch_server import CLIP, changed, wait_until

from .editor import TITLE, command, open_prompt, shoot, wait_for_the_editor


def test_the_toggle_in_settings_turns_the_switch_on_for_the_server_or_says_that_it_could_not(page, server):
    command(page, "Comfy.ShowSettingsDialog")
    page.get_by_role("dialog").get_by_text("ROCm Ninodes", exact=True).first.click()
    toggle = page.locator("[data-setting-id='RocmNinodes.Switch'] [role=switch]")
    toggle.wait_for()
    page.context.set_offline(True)
    try:
        toggle.click()
        page.get_by_text("The setting was not changed. ComfyUI does not answer.").first.wait_for()
        expect(toggle).not_to_be_checked()
        shoot(page, "no server")
        assert page.get_by_text("Failed to fetch").count() == 0
    finally:
        page.context.set_offline(False)
    with page.expect_response("**/rocm-ninodes/switch"):
        toggle.click()
    page.keyboard.press("Escape")
    assert server.call("/rocm-ninodes/switch")["on"]
    server.call("/rocm-ninodes/switch", {"on": False})
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    page.wait_for_function("app.extensionManager.setting.get('RocmNinodes.Switch') === false")


def test_compare_warns_first_shows_both_clips_and_copies_nothing_private(page):
    open_prompt(page, {**CLIP, "6": {**CLIP["6"], "_meta": {"title": TITLE}}}, "compared", False)
    command(page, "RocmNinodes.Compare")
    dialog = page.locator(".ninodes-dialog")
    expect(dialog).to_contain_text("runs the open workflow more than once")
    dialog.get_by_text("Quick: 4 runs").dblclick()
    expect(dialog.locator(".ninodes-verdict")).to_contain_text("same picture")
    page.wait_for_function("[...document.querySelectorAll('.ninodes-pair img')].filter(e => e.naturalWidth == 48)[1]")
    assert dialog.locator("td:first-child").all_inner_texts() == ["KSampler", TITLE, "All timed nodes"]
    shoot(page, "compare")
    dialog.get_by_text("Copy as text").click()
    dialog.get_by_text("Copied").wait_for()
    text = page.evaluate("navigator.clipboard.readText()")
    assert [words for words in ("VAEDecode", "secret", TITLE) if words in text] == ["VAEDecode"]
    assert not page.evaluate("window.hacked")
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


def test_the_self_test_saves_its_page_and_one_that_is_stopped_leaves_that_alone(page, server):
    def start():
        command(page, "RocmNinodes.Selftest")
        dialog.get_by_role("button", name="Start", exact=True).dblclick()

    dialog = page.locator(".ninodes-dialog[open]")
    file = server.folder / "output" / "ninodes-selftest.md"
    start()
    expect(dialog).to_contain_text("checks are done", timeout=120_000)
    expect(dialog.locator(".ninodes-verdict")).to_contain_text("No GPU was tested", timeout=300_000)
    written = file.stat().st_mtime_ns
    dialog.get_by_text("Close").click()
    start()
    dialog.get_by_text("Cancel").click()
    expect(dialog).to_contain_text("The self-test was stopped, and nothing was saved.")
    dialog.get_by_text("Close").click()
    command(page, "RocmNinodes.Selftest")
    dialog.get_by_text("Show the last result").click()
    expect(dialog).to_contain_text("a new issue, on the page that you installed ROCm Ninodes from")
    shoot(page, "self-test")
    assert dialog.locator(".ninodes-figures").text_content() == file.read_text("utf-8")
    assert file.stat().st_mtime_ns == written
    page.keyboard.press("Escape")
