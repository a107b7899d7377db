"""Compare with stock, on a real server."""

import re

import pytest
import torch
from comfy_host import NinodesError, nodes, on_one_host, pack
from PIL import Image
from switch_server import CLIP, SWITCH, changed, wait_until

from rocm_ninodes.workflows.building import node


def compared(server, workflow, timed):
    plan = server.call("/rocm-ninodes/compare", {"prompt": workflow, "timed": timed})
    entries = [server.run(each["prompt"]) for each in plan["runs"]]
    return server.call(f"/rocm-ninodes/compare/{plan['id']}"), entries


@pytest.mark.parametrize("on", [True, False])
def test_a_comparison_reruns_each_stage_on_both_sides_and_its_text_holds_nothing_private(server, on):
    workflow = {**CLIP, "6": {**CLIP["6"], "_meta": {"title": "My secret title"}}}
    before = set(server.folder.glob("output/*"))
    start = server.call(SWITCH, {"on": on}) and len(server.log())
    result, entries = compared(server, workflow, 2)
    assert server.log()[start:].count("NinodesVAEDecode: ") == 3
    for timed in (*entries[1:3], *entries[4:]):
        assert set(timed["events"]["execution_cached"]["nodes"]) == set("1234")
    assert [row[0] for row in result["rows"]] == ["KSampler", "My secret title", "All timed nodes"]
    assert re.fullmatch(r"ROCm (took|was) .*, and gave the (very )?same picture.*\.", result["verdict"])
    assert not re.search("secret|seeded|safetensors|/", result["text"])
    for name in result["pictures"][0].values():
        with Image.open(server.folder / "temp" / name) as clip:
            assert (clip.size, clip.n_frames) == ((48, 32), 5)
    assert set(server.folder.glob("output/*")) == before


@on_one_host
@pytest.mark.skipif(not nodes.SaveImage.RETURN_TYPES, reason="its Save Image hands nothing on")
def test_a_save_node_in_the_middle_is_left_out_of_a_comparison_too(server):
    onward = {"inverted": node("ImageInvert", image=["7", 0]), "9": node("PreviewImage", images=["inverted", 0])}
    before = set(server.folder.glob("output/*"))
    result, _ = compared(server, CLIP | onward, 1)
    assert (len(result["pictures"]), set(server.folder.glob("output/*"))) == (2, before)


@on_one_host
def test_a_comparison_loads_nothing_for_a_branch_that_is_not_taken(server):
    unused = {"no VAE": node("TheirEmptyLoader"), "other": changed(CLIP, "6", vae=["no VAE", 0])["6"]}
    unused["p"] = node("ComfySwitchNode", switch=True, on_true=["6", 0], on_false=["other", 0])
    result, entries = compared(server, changed(CLIP, "7", images=["p", 0]) | unused, 1)
    assert "same picture" in result["verdict"]
    assert not any("no VAE" in each["events"]["execution_cached"]["nodes"] for each in entries)


@on_one_host
def test_a_comparison_says_that_a_forecast_differs(server):
    forecast = {"f": node("NinodesForecastSteps", model=["1", 0], speed=2.0)}
    result, _ = compared(server, changed(CLIP, "5", model=["f", 0], steps=10) | forecast, 1)
    assert re.fullmatch(r"In one timed run, .* differs, because it forecasts steps\.", result["verdict"])
    assert re.fullmatch(r"The largest difference in a pixel is [\d.]+ .*255.*\.", result["difference"])
    assert "PSNR" in result["text"]


@on_one_host
def test_a_tiled_decode_that_fits_one_tile_gives_the_same_picture(server):
    tiles = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
    result, _ = compared(server, CLIP | {"6": node("VAEDecodeTiled", **CLIP["6"]["inputs"], **tiles)}, 1)
    assert "same picture" in result["verdict"]


@on_one_host
def test_every_picture_that_was_made_is_judged(server):
    more = {"b": node("TheirBlocker", images=["6", 0]), "s": node("TheirSizes", images=["6", 0])}
    more |= {"7": node("PreviewImage", images=["b", 0]), "9": node("PreviewImage", images=["s", 0])}
    result, _ = compared(server, CLIP | more, 1)
    assert (len(result["pictures"]), "10 x 48x32, 5 x 48x16" in result["text"]) == (2, True)


@on_one_host
def test_in_fp32_stocks_own_step_cache_is_named(server):
    cache = node("EasyCache", model=["1", 0], reuse_threshold=3.0, start_percent=0.0, end_percent=1.0, verbose=False)
    verdict = compared(server, changed(CLIP, "5", model=["c", 0], steps=8) | {"c": cache}, 1)[0]["verdict"]
    assert "a picture that differs, because stock's step cache spoils its own input" in verdict


def test_its_end_stops_its_runs_and_no_others(server):
    plan = server.call("/rocm-ninodes/compare", {"prompt": changed(CLIP, "5", steps=9999), "timed": 1})
    first, *_ = [server.submit(run["prompt"]) for run in plan["runs"]]
    other = server.submit(CLIP)
    wait_until(lambda: server.call("/queue")["queue_running"])
    server.call(f"/rocm-ninodes/compare/{plan['id']}/end", {})
    assert (server.wait(other)["status"]["completed"], server.wait(first)["status"]["completed"]) == (True, False)


@on_one_host
def test_one_whose_editor_has_gone_ends_after_the_run_in_hand(server):
    server.call("/rocm-ninodes/editor", {"client": "gone"})
    plan = server.call("/rocm-ninodes/compare", {"prompt": CLIP, "timed": 1})
    server.wait(server.call("/prompt", {"prompt": plan["runs"][0]["prompt"], "client_id": "gone"})["prompt_id"])

    def has_ended():
        with pytest.raises(RuntimeError) as refusal:
            server.call(f"/rocm-ninodes/compare/{plan['id']}")
        return "has ended" in str(refusal.value)

    wait_until(has_ended)


def judged(pictures, seconds=(1, 1, 1, 1), quantized=False):
    """A comparison whose runs have given pictures of these levels."""
    decode = {"2": CLIP["2"], "5": node("EmptyLatentImage"), "6": CLIP["6"], "7": CLIP["7"]}
    plan = pack("rocm_ninodes.comparison.prompts").pairing_of(decode, pack("nodes.host.catalog").kind_of)
    comparison = pack("nodes.compare.session").Comparison(plan, len(seconds) // 2 - 1)
    comparison.quantized = quantized
    comparison.sampler_precisions = {"fp32"}
    for number, (level, time) in enumerate(zip(pictures, seconds, strict=True)):
        comparison.readings[number]["6"] = pack("rocm_ninodes.device.meter").Reading(time)
        comparison.keep(number, 0, [level * torch.linspace(0.5, 1, 192).view(1, 8, 8, 3)])
    return comparison


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"pictures": (0.5, 0.5, 0.51, 0.5)}, "more than rounding explains, so the times do not count"),
        ({"pictures": (0.5, 0.5, 0.503, 0.503), "quantized": True}, "up to the rounding of the model's quantized"),
        ({"pictures": (torch.nan, torch.nan, 0.5, 0.5), "seconds": (1, 1, 2, 2)}, "^Stock gave a black picture"),
        ({"pictures": (0, 0, 0.5, 0.5)}, "^Stock gave a black picture"),
        ({"pictures": (0.5, 0.5, torch.nan, 0.5)}, "the times do not count"),
        ({"pictures": [0.5] * 8, "seconds": (1, 0.17, 0.16, 0.5, 1, 0.35, 0.2, 0.36)}, "too noisy to tell"),
        ({"pictures": [0.5] * 4}, "took as long as stock, and gave the very same picture"),
    ],
)
def test_the_verdict_follows_what_was_measured(given, words):
    assert re.search(words, judged(**given).result()["verdict"])


def test_a_difference_that_nobody_can_see_is_told_in_words():
    difference = judged((0.5, 0.5, 0.5000001, 0.5000001)).result()["difference"]
    assert difference == "No pixel differs by as much as one of a picture's 255 levels, which is too little to see."


def test_a_full_disk_gives_a_sentence(monkeypatch):
    def full(*given, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", full)
    with pytest.raises(NinodesError, match="temporary folder: No space left on device"):
        judged([0.5] * 4).result()


def test_another_packs_saver_in_the_way_is_refused(monkeypatch):
    members = {
        "RETURN_TYPES": ("IMAGE",),
        "OUTPUT_NODE": True,
        "INPUT_TYPES": lambda: {"required": {"images": ("IMAGE",)}},
    }
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "Both", type("Both", (), members))
    workflow = {"2": CLIP["2"], "5": node("EmptyLatentImage"), "6": CLIP["6"], "b": node("Both", images=["6", 0])}
    with pytest.raises(NinodesError, match='"Both" may save files on each run'):
        pack("rocm_ninodes.comparison.prompts").pairing_of(
            workflow | {"7": node("PreviewImage", images=["b", 0])}, pack("nodes.host.catalog").kind_of
        )
