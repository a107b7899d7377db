"""Where a run's time went, a run that slows, and staying awake, in a real ComfyUI."""

import itertools
import re
import time
from types import SimpleNamespace

import pytest
from comfy_host import call, latent, pack, prompt
from switch_server import CLIP, OFF, SWITCH, changed, meddle, run, wait_until

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node


def test_the_report_times_every_node_and_its_first_step_is_about_the_longest(server):
    meddle(server, "long")
    waiting = {"9": node("TheirWait", images=["6", 0], seconds=1.5), "7": node("PreviewImage", images=["9", 0])}
    entry = run(server, changed(CLIP, "5", seed=31) | waiting)
    meddle(server, "short")
    first, *_others = entry["times"]
    assert (first["title"], first["seconds"] >= 1.5, first["share"] > 0.3) == ("TheirWait", True, True)
    whole = (entry["events"]["execution_success"]["timestamp"] - entry["events"]["execution_start"]["timestamp"]) / 1000
    assert 0 < sum(share["seconds"] for share in entry["times"]) <= whole + 0.01
    assert re.search(r"Where the time went, of .* s:\n  TheirWait: \d.\d s \(\d+%\)", entry["text"])
    assert 'Next steps:\n  1. "TheirWait"' in entry["text"]


@pytest.mark.parametrize("ending", ["success", "error", "interrupted"])
def test_windows_stays_awake_for_the_length_of_a_prompt(server, ending):
    def asked():
        return server.run({"0": node("TheirWindows", serial=time.monotonic_ns())})["outputs"]["0"]["asked"]

    start = len(asked())
    seconds = {"success": 0.3, "error": -1.0, "interrupted": 600.0}[ending]
    workflow = CLIP | {
        "9": node("TheirWait", images=["6", 0], seconds=seconds),
        "7": node("PreviewImage", images=["9", 0]),
    }
    logged, job = len(server.log()), server.submit(workflow)
    if ending == "interrupted":
        wait_until(lambda: "waiting, with Windows asked for 0x80000003" in server.log()[logged:])
        server.call("/interrupt", {})
    assert f"execution_{ending}" in server.wait(job)["events"]
    wait_until(lambda: asked()[start:] == ["0x80000003", "0x80000000"])
    server.call(SWITCH, {"awake": False})
    run(server, changed(CLIP, "5", seed=32))
    server.call(SWITCH, OFF)
    run(server, changed(CLIP, "5", seed=33))
    assert len(asked()) == start + 2


def test_the_variable_turns_staying_awake_off(monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KEEP_AWAKE", "off")
    assert pack("nodes.setting").current().awake is False


def test_the_self_test_waits_for_an_empty_queue_and_gives_way_to_a_workflow(server):
    path, endless = "/rocm-ninodes/selftest", changed(CLIP, "5", steps=9999)
    assert server.call(path, {})["done"] == 0
    job = server.submit(endless)
    wait_until(lambda: "A workflow was queued" in server.call(path).get("error", ""))
    with pytest.raises(NinodesError, match="when the queue is empty"):
        server.call(path, {})
    wait_until(lambda: server.call("/interrupt", {}) or server.call(f"/history/{job}"))
    server.call(path, {}), server.call(f"{path}/end", {})
    wait_until(lambda: "was stopped" in server.call(path).get("error", ""))


@pytest.fixture
def sample(flux, monkeypatch):
    """On a clock on which a pass takes 3 s for each item of its batch, the first 20 s more, and later ones `factor`."""

    def run(slow_from=99, model=flux, **changes):
        clock, count, apply = [0.0], itertools.count(1), type(flux.model)._apply_model

        def timed(self, x, *args, **options):
            number = next(count)
            clock[0] += (3 * len(x) + 20 * (number == 1)) * (4 if number >= slow_from else 1)
            return apply(self, x, *args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(type(flux.model), "_apply_model", timed)
            patch.setattr(pack("nodes.sampling.pacing"), "time", SimpleNamespace(perf_counter=lambda: clock[0]))
            inputs = {"positive": prompt(), "negative": prompt(seed=2), "latent_image": latent(1, 16, 4, 4)}
            call("NinodesKSampler", model=model, **{**inputs, "steps": 10, "cfg": 1.0, **changes})
        return pack("nodes.run.running").RECENT[-1].warnings

    return run


def test_a_run_that_slows_says_when_and_gives_the_known_causes(sample):
    call("NinodesReport")
    (warning,) = sample(slow_from=6)
    assert warning.startswith("from step 6 on, 35 s into the sampling, equal steps took 4.0x as long")
    assert all(cause in call("NinodesReport") or cause in warning for cause in ("display", "heat", "spilled"))


def test_a_first_steps_races_forecasts_and_a_change_of_guidance_do_not_set_it_off(sample, flux):
    assert sample() == sample(model=call("NinodesForecastSteps", model=flux)) == []
    late = call("ConditioningSetTimestepRange", conditioning=prompt(seed=2), start=0.5, end=1.0)
    assert sample(negative=late, cfg=2.0) == []
    shrinking = flux.clone()
    shrinking.set_model_attn1_patch(lambda q, k, v, **options: {})
    assert sample(slow_from=6, model=shrinking) == []
