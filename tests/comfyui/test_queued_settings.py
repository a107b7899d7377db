"""A prompt keeps its setting, the cache never mistakes one setting for another, and the overrides go in the end."""

import uuid

import numpy as np
import pytest
from switch_server import CLIP, OFF, SAVER, SWITCH, changed, pixels, run, wait_until

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node

EXPANDING = node("TheirExpander", model=["1", 0], positive=["3", 0], latent_image=["4", 0], steps=10)


@pytest.mark.parametrize("loader", [node("TheirLoader"), CLIP["1"]], ids=["their loader", "stock's loader"])
def test_a_node_that_expands_into_a_sampler_never_gives_a_cached_forecast(server, loader):
    workflow = CLIP | SAVER | {"1": loader, "5": EXPANDING}
    server.call(SWITCH, {**OFF, "forecast": True})
    first = run(server, workflow)
    server.call(SWITCH, OFF)
    after = run(server, changed(workflow, "8", uncached=1))
    exact = run(server, changed(workflow, "3", text="b secret prompt"))  # the same prompt, past the cache
    assert np.array_equal(pixels(after), pixels(exact))
    assert ("forecasts were" in first["log"]) == (loader == CLIP["1"])
    assert "runs inside another pack's node" in first["log"]


def blocked(server):
    """Queues a prompt that runs until it is cancelled."""
    image = node("EmptyImage", width=8, height=8, batch_size=1, color=0)
    job = server.submit({"1": image, "6": node("TheirWait", images=["1", 0], seconds=99.0)} | SAVER)
    wait_until(lambda: [each[1] for each in server.call("/queue")["queue_running"]] == [job])
    return job


def unblock(server, job):
    def is_over():
        server.call("/interrupt", {"prompt_id": job})
        return job in server.call(f"/history/{job}")

    wait_until(is_over)


@pytest.mark.parametrize("on", [True, False])
def test_a_refused_request_with_a_waiting_prompts_id_changes_nothing(server, on):
    server.call(SWITCH, {"on": on})
    blocking, job = blocked(server), str(uuid.uuid4())
    server.call("/prompt", {"prompt": changed(CLIP, "5", seed=60 + on), "prompt_id": job})
    server.call(SWITCH, {"on": not on})
    with pytest.raises(NinodesError, match="refused"):
        server.call("/prompt", {"prompt": {"1": node("Missing")}, "prompt_id": job})
    start = len(server.log())
    unblock(server, blocking)
    server.wait(job)
    assert ("NinodesKSampler: " in server.log()[start:]) == on


def test_the_overrides_go_when_their_last_prompt_is_deleted(server):
    server.call(SWITCH, OFF)
    blocking = blocked(server)
    server.call(SWITCH, {"on": True})
    job = server.submit(CLIP)
    server.call(SWITCH, OFF)
    look = server.submit({"0": node("TheirMeddle", action=f"look {job}")})
    server.call("/queue", {"delete": [job]})
    wait_until(lambda: "put stock's nodes back" in server.log().rpartition("got prompt")[2])
    unblock(server, blocking)
    assert server.wait(look)["outputs"]["0"]["changed"] == []
