"""The offer after a crash, and Cancel as a pause."""

import pytest
from playwright.sync_api import expect
from saved_runs import cancel_at_the_gate, doomed_server, files, saved, slow_clip, wait_for_record
from switch_server import SWITCH, wait_until

from .editor import TITLE, command, notice, shoot


@pytest.fixture(autouse=True)
def _as_it_was(page):
    """On reconnecting, the page that all tests share has taken over this test's settings."""
    yield
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    page.wait_for_function("app.extensionManager.setting.get('RocmNinodes.Switch') === false")
    page.evaluate("document.querySelector('#ninodes-notices').replaceChildren()")


def reconnect(page):
    page.evaluate("document.querySelector('#ninodes-notices').replaceChildren()")
    page.evaluate("app.api.socket.close()")


def test_after_a_kill_the_editor_offers_the_run_and_its_queue_and_waits(page, server, switched, tmp_path):
    (gate := tmp_path / "gate").touch()
    workflow = slow_clip(gate)
    workflow["5"] = workflow["5"] | {"_meta": {"title": TITLE}}
    with doomed_server(server) as doomed:
        for each in (workflow, slow_clip(), slow_clip()):
            doomed.submit(each)
        wait_for_record(server, '"step": 2')
        wait_until(lambda: sum(path.parent.name == "prompts" and path.suffix == ".json" for path in files(server)) == 3)
    gate.unlink()
    reconnect(page)
    offer = notice(page, "resume")
    expect(offer).to_contain_text(f'A run was interrupted in "{TITLE}", after step 2 of 6.')
    expect(offer).to_contain_text("2 prompts were waiting.")
    shoot(page, "resume")
    assert not page.evaluate("window.hacked")
    assert server.call("/queue") == {"queue_running": [], "queue_pending": []}
    offer.get_by_role("button", name="Resume").click()
    page.get_by_text("3 prompts are queued again.").first.wait_for()
    expect(offer).to_have_count(0)
    wait_until(lambda: not (server.call("/queue")["queue_running"] or saved(server) or files(server)))
    assert "with 3 steps restored" in server.log()


def test_the_menu_resumes_a_cancelled_run_and_an_offer_can_be_discarded(page, server, switched, tmp_path):
    (gate := tmp_path / "gate").touch()
    server.call(SWITCH, {"resume_after": 0})
    cancel_at_the_gate(server, slow_clip(gate))
    gate.unlink()
    command(page, "RocmNinodes.Resume")
    expect(notice(page, "report")).to_contain_text("Steps 1 to 3 were restored from a saved run.")
    assert saved(server) == []

    gate.touch()
    cancel_at_the_gate(server, slow_clip(gate))
    [record] = saved(server)
    [path] = (path for path in files(server) if path.name == f"{record['id']}.json")
    path.write_text(path.read_text().replace('"cancelled"', '"interrupted"'))  # as a crash would have left it
    reconnect(page)
    notice(page, "resume").get_by_role("button", name="Discard").click()
    expect(notice(page, "resume")).to_have_count(0)
    assert files(server) == []
    command(page, "RocmNinodes.Resume")
    page.get_by_text("There is no run to resume.").first.wait_for()
