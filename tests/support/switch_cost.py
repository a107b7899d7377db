"""What the switch adds to a prompt of 500 nodes, of which half have a twin. Run this file for the time."""

import asyncio
import time
from statistics import median
from types import SimpleNamespace

import pytest
from comfy_host import pack
from switch_server import CLIP, changed

overrides, queueing, host = (pack(f"nodes.{name}") for name in ("switch.overrides", "switch.queueing", "host.server"))


def fingerprinting(monkeypatch, state):
    """All that comes between the request and the first node."""
    import execution
    from comfy_execution import graph, progress

    prompt = {f"{copy}:{key}": changed(CLIP, key)[key] for copy in range(125) for key in "1567"}
    prompt |= {f"{copy}:1": changed(CLIP, "7")["7"] for copy in range(125)}
    running = {0: (0, "id", prompt, {}, [])}
    queue = SimpleNamespace(currently_running=running, get_current_queue_volatile=lambda: ([], []))
    queue.get_history = lambda *given, **options: {}
    server = SimpleNamespace(prompt_queue=queue)
    monkeypatch.setattr(host, "prompt_server", lambda: server), monkeypatch.setenv("ROCM_NINODES_SWITCH", state)

    async def work():
        started = time.perf_counter()
        queueing.on_prompt({"prompt": prompt, "prompt_id": "id"})
        progress.reset_progress_state("id", dynamic := graph.DynamicPrompt(prompt))
        cache = execution.IsChangedCache("id", dynamic, None)
        found = [await cache.get(key) for key in prompt]
        progress.get_progress_state().start_progress("0:1")
        return time.perf_counter() - started, found

    seconds, found = asyncio.run(work())
    running.clear(), monkeypatch.setenv("ROCM_NINODES_SWITCH", "off"), queueing.sweep()
    assert (sum(map(bool, found)), any("is_changed" in node for node in prompt.values())) == (
        250 * (state == "on"),
        False,
    )
    return seconds


if __name__ == "__main__":
    off, on = (median(fingerprinting(pytest.MonkeyPatch(), state) for _ in range(21)) for state in ("off", "on"))
    print(f"The switch adds {1000 * (on - off):.1f} ms.")
