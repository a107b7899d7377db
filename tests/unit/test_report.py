import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ninodes.accuracy import MIXED_WORDS
from rocm_ninodes.records.outcome import Advice, Aside, Fidelity, RunOutcome, Steps, set_precision
from rocm_ninodes.report.account import Account, Logged
from rocm_ninodes.report.stages import Observations, stages_of
from rocm_ninodes.report.wording import TUNING, report
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.kinds import OTHER_PACK, OUR_PACK, Kind, TypedPrompt

OUTPUTS = {
    "CheckpointLoaderSimple": ("MODEL", "CLIP", "VAE"),
    "KSampler": ("LATENT",),
    "VAEDecode": ("IMAGE",),
    "VAEDecodeTiled": ("IMAGE",),
    "EasyCache": ("MODEL",),
    "TeaCache": ("MODEL",),
    "Sampler": ("LATENT",),
    "ForecastSteps": ("MODEL",),
    "TuneVAE": ("VAE",),
    "VAEEncode": ("LATENT",),
    "Switch": ("*",),
    "Save": (),
}


def catalog(name):
    plain = name.removeprefix("Ninodes").removeprefix("Their")
    packs = {"Ninodes" + plain: {"pack": OUR_PACK}, "Their" + plain: {"pack": OTHER_PACK}}
    lazy = frozenset(["a", "b"] if plain == "Switch" else [])
    inputs = {"precision": "COMBO"} if plain == "TuneVAE" else {}
    return Kind(
        plain, outputs=OUTPUTS[plain], inputs=inputs, is_output=plain == "Save", lazy=lazy, **packs.get(name, {})
    )


GRAPH = {
    "load": node("CheckpointLoaderSimple"),
    "sample": node("NinodesKSampler", model=["load", 0]),
    "decode": node("NinodesVAEDecode", samples=["sample", 0], vae=["load", 2]),
    "save": node("Save", images=["decode", 0]),
}


def sampled(steps=None, **changes):
    fields = {"work": "20 steps on [1, 4, 8, 8]", "precision": "fp32", "seconds": 4.0}
    return RunOutcome("NinodesKSampler", "sample", steps=Steps(20, **steps or {}), **fields | changes)


def decoded(**changes):
    fields = {"precision": "fp32", "seconds": 1.5, "peak_bytes": 1 << 30, "size": [1, 1, 1024, 768]}
    return RunOutcome("any name", "decode", **fields | changes)


def forecast(miss, **changes):
    fields = {"work": "the model ran on 10 of 20 steps", "steps": Steps(20, 10, 10, miss=miss), "seconds": 3.9}
    return RunOutcome("any name", "forecast", "NinodesKSampler", used=["forecast steps"], **fields | changes)


def through(kind, sampler="NinodesKSampler"):
    return {"patch": node(kind, model=["load", 0]), "sample": node(sampler, model=["patch", 0])}


def reported(nodes=None, cached=(), trace=None, account=None, **outcomes):
    outcomes = {key: each for key, each in {"sample": [sampled()], "decode": [decoded()], **outcomes}.items() if each}
    prompt = TypedPrompt(GRAPH | (nodes or {}), catalog)
    saves = [key for key, kind in prompt.kinds.items() if kind.is_output]
    stages = stages_of(Observations(prompt, saves, outcomes, outcomes.keys() - set(cached), **trace or {}))
    return report(Account(stages, on_gpu=True, **account or {}))


def written(*arguments, **options):
    return reported(*arguments, **options).text


def test_a_first_run_has_its_tuning_as_a_row_and_no_verdict_on_speed():
    outcomes = {"decode": [decoded(used=["fused convolutions"], tuning_seconds=10)]}
    result = reported(trace={"elapsed": {"sample": 6.0, "decode": 13.0}}, **outcomes)
    assert result.text.split("\n\n") == [
        "The picture is exact.",
        f"Where the time went, of 19 s:\n  {TUNING}: 10 s (53%)\n  KSampler: 6.0 s (32%)\n  VAEDecode: 3.0 s (16%)",
        "KSampler:\n  Sampled 20 steps in fp32.",
        "VAEDecode: 1.00 GB of extra memory.\n  Decoded 1 picture at 1024x768 pixels with precision fp32. Exact. "
        "Used: fused convolutions.",
    ]
    assert result.notice == (
        "The picture is exact. Tuning took 10 s (53%): that is once for a new model or size. Used: fused convolutions."
    )
    assert [row.node for row in result.times] == ["", "sample", "decode"]
    assert TUNING not in written(cached=["decode"], trace={"elapsed": {"sample": 6.0, "decode": 0.1}}, **outcomes)


def test_tuning_within_an_inner_run_counts_once():
    inner = forecast(0.1, tuning_seconds=2)
    result = reported(trace={"elapsed": {"sample": 5.0}}, sample=[inner, sampled(tuning_seconds=2)])
    assert [(row.title, row.seconds) for row in result.times] == [("KSampler", 3), (TUNING, 2)]


def test_two_nodes_with_one_title_are_told_apart():
    second = {"again": node("NinodesKSampler", model=["load", 0], latent=["sample", 0])}
    second["decode"] = node("NinodesVAEDecode", samples=["again", 0], vae=["load", 2])
    result = reported(second, trace={"elapsed": {"sample": 2.0, "again": 1.0}}, again=[sampled()])
    assert [(row.title, row.node) for row in result.times] == [
        ("KSampler #sample", "sample"),
        ("KSampler #again", "again"),
    ]
    assert [key for key, _ in result.sections] == ["sample", "again", "decode"]


@pytest.mark.parametrize("nodes", [{}, through("NinodesForecastSteps")], ids=["the setting", "the node"])
def test_the_notice_of_a_forecast_says_how_close_it_was_and_has_the_advice(nodes):
    far = forecast(0.5, advice=[Advice("Set speed to 1.5.", "speed")])
    notice = reported(nodes, sample=[far, sampled()]).notice
    assert re.search(r"ran on 10 of 20 steps\. The picture will differ clearly\. .*: Set speed to 1\.5\.", notice)
    assert "very near the full run's" in reported(nodes, sample=[forecast(0.04), sampled()]).notice


def test_what_comfyui_logged_stays_text_and_only_a_fault_reaches_the_notice():
    harmless = Logged(7, ("clip missing:\n\x1b[31m{x}",))
    result = reported(trace={"logged": {"load": harmless}})
    assert "CheckpointLoaderSimple:\n  ComfyUI logged 7 warnings, first:\n    clip missing:  [31m{x}\n" in result.text
    assert result.notice == "The picture is exact."
    fault = reported(trace={"logged": {"load": Logged(fault='"{title}" is wrong.')}})
    assert fault.notice == '"CheckpointLoaderSimple" is wrong. The picture is exact.'


FUSED = {"used": ["fused attention", "padded weight"]}
LOST = {"aside": [Aside("fused attention is not used", "it needs 16 bits", True)]}
STOCK = {"decode": {**GRAPH["decode"], "class_type": "VAEDecode"}}
TUNED = {
    "tune": node("NinodesTuneVAE", vae=["load", 2]),
    "decode": node("VAEDecode", samples=["sample", 0], vae=["tune", 0]),
}
BRANCHES = {
    "draft": node("NinodesKSampler", model=["load", 0]),
    "pick": node("Switch", a=["sample", 0], b=["draft", 0]),
    "decode": node("NinodesVAEDecode", samples=["pick", 0], vae=["load", 2]),
}
STARTED = {"started": {"sample", "pick", "decode", "save"}}
UNKNOWN = "It is not known how faithful the picture is"
CASES = {
    "a cache that skipped nothing": (
        written(through("EasyCache"), sample=[sampled({"stock_cache": True})]),
        ["The picture is exact.", "skipped no step"],
    ),
    "a cache that skipped": (
        written(through("EasyCache"), sample=[sampled({"skipped": 7, "stock_cache": True})]),
        ['approximate, because of "EasyCache"', "skipped 7 of the model's passes"],
    ),
    "a cache in a compiled model": (written(sample=[sampled({"unseen": True})]), [UNKNOWN, "skipped steps unseen"]),
    "a sampler without our code": (
        written({"sample": node("TheirSampler", model=["load", 0])}, sample=[]),
        ['no part in "Sampler", so that was not checked', "turn the switch on"],
    ),
    "our own coarser setting": (
        written(sample=[sampled(precision="bf16", stock_precision="fp32")]),
        ['because of precision bf16 in "KSampler"', "where stock uses fp32"],
    ),
    "a lost gain": (written(sample=[sampled(**LOST)]), ["Fused attention is not used, because it needs 16 bits."]),
    "a precision that the switch lacks": (
        written(STOCK, account={"switch_on": True}, decode=[decoded(advice=[set_precision("bf16")])]),
        ["(first swap it for its ROCm twin, which the node's menu does): Set precision to bf16."],
    ),
    "a forecast that missed": (
        written(through("NinodesForecastSteps"), sample=[forecast(0.5, advice=[Advice("Lower.", "speed")]), sampled()]),
        ['approximate, because of "ForecastSteps".', "The model ran on 10 of 20 steps.", '1. "ForecastSteps": Lower.'],
    ),
    "no picture": (written({"save": node("Save", samples=["sample", 0])}), ["No picture was made"]),
    "a picture that only became a latent again": (
        written({"encode": node("VAEEncode", pixels=["decode", 0]), "save": node("Save", samples=["encode", 0])}),
        ["No picture was made"],
    ),
    "a forecast that reached no picture": (
        written({"draft": BRANCHES["draft"], "keep": node("Save", samples=["draft", 0])}, draft=[forecast(0.1)]),
        ["The picture is exact."],
    ),
    "two pictures": (
        written(
            {"other": GRAPH["decode"], "keep": node("Save", images=["other", 0])}, other=[decoded(precision="bf16")]
        ),
        ["The coarsest picture is not exact"],
    ),
    "a branch that never ran": (written(BRANCHES, trace=STARTED), ["The picture is exact."]),
    "a branch that may be cached": (written(BRANCHES, ["draft"], trace=STARTED, draft=[forecast(0.1)]), [UNKNOWN]),
    "a forgotten run": (written(sample=[], trace={"complete": False}), [UNKNOWN, "no longer remembered"]),
    "mixed": (written(decode=[decoded(precision="mixed")]), ["is nearly exact", MIXED_WORDS]),
    "bf16": (written(decode=[decoded(precision="bf16")]), ["is not exact but rounded to 16 bits"]),
    "a model in 16 bits": (written(sample=[sampled(precision="bf16")]), ["exact, apart from the model's own 16-bit"]),
    "rounded weights": (
        written(decode=[decoded(weights_in="bf16", advice=[Advice("Load it.")])]),
        ["is not exact", "loaded in bf16", '1. "VAEDecode": Load it.'],
    ),
    "blended": (written(decode=[decoded(route="blended", reason="it is large")]), ["approximate", "it is large"]),
    "stock's tiles": (
        written({"decode": {**GRAPH["decode"], "class_type": "VAEDecodeTiled"}}, decode=[]),
        ['no part in "VAEDecodeTiled"'],
    ),
    "a tuned VAE in a stock node": (
        written(TUNED, decode=[decoded(advice=[set_precision("fp32")])] * 2),
        ['1. "VAEDecode" (its precision is set in "TuneVAE"): Set precision to fp32.'],
    ),
    "fused attention": (
        written(sample=[sampled(**FUSED)], decode=[decoded(route="stock", reason="it is new", **FUSED)]),
        ["in fp32. Used: fused attention and padded weight.", "by stock's code, because it is new"],
    ),
    "no kernels": (written(account={"kernels_off": "Triton is missing"}), ["because Triton is missing."]),
    "a long run": (
        written(sample=[sampled({"forecastable": True})], trace={"elapsed": {"sample": 60, "decode": 60}}),
        ['put ROCm Forecast Steps before "KSampler"', "Set precision to mixed"],
    ),
    "a clip": (written(decode=[decoded(size=[1, 81, 640, 480])]), ["1 clip of 81 frames at 640x480 pixels"]),
    "a title with a line break": (
        written({"sample": {**GRAPH["sample"], "_meta": {"title": "A\nB"}}}),
        ["\nA B:\n"],
    ),
    "none of ours": (
        written({"sample": node("KSampler", model=["load", 0]), "decode": node("VAEDecode")}, sample=[], decode=[]),
        ["No ROCm node ran"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_words_follow_from_the_run_and_the_graph(case):
    text, words = CASES[case]
    assert [each for each in words if each not in text] == [], text


SAVINGS = st.sampled_from([{}, {}, FUSED, LOST])
TROUBLE = st.sampled_from([{}, {}, {"warnings": ["redone"]}, {"warnings": ["slow"], "advice": [Advice("Mend it.")]}])
SECONDS = st.sampled_from([0.5, 60.0])
SAMPLERS = st.builds(
    lambda savings, steps, trouble, **fields: sampled(steps, **savings, **trouble, **fields),
    SAVINGS,
    st.sampled_from([{}, {}, {"stock_cache": True}, {"skipped": 3}, {"foreign": True}, {"unseen": True}]),
    TROUBLE,
    precision=st.sampled_from(["fp32", "bf16"]),
    stock_precision=st.sampled_from(["", "fp32", "bf16"]),
    seconds=SECONDS,
)
DECODES = st.builds(
    lambda savings, trouble, **fields: decoded(**savings, **trouble, **fields),
    SAVINGS,
    TROUBLE,
    precision=st.sampled_from(["fp32", "fp32", "mixed", "bf16", "fp16"]),
    route=st.sampled_from(["ours", "ours", "stock", "blended"]),
    weights_in=st.sampled_from(["", "", "bf16"]),
    seconds=SECONDS,
)
FORECASTS = st.lists(st.builds(forecast, st.sampled_from([None, 0.05, 0.2, 0.9, float("nan")])), max_size=1)


@settings(max_examples=400)
@given(
    SAMPLERS, FORECASTS, st.lists(DECODES, max_size=2), st.sets(st.sampled_from(["sample", "decode"])), st.booleans()
)
def test_no_report_contradicts_itself(sampler, forecasts, decodes, cached, saves_picture):
    nodes = through("NinodesForecastSteps") if forecasts else {}
    if not decodes:
        nodes["decode"] = {**GRAPH["decode"], "class_type": "VAEDecode"}
    if not saves_picture:
        nodes["save"], decodes = node("Save", samples=["sample", 0]), []
    elapsed = {"sample": sampler.seconds, "decode": sum(each.seconds for each in decodes)}
    result = reported(nodes, cached, {"elapsed": elapsed}, sample=[*forecasts, sampler], decode=decodes)
    text = result.text
    verdict, _, body = text.partition("\n\n")
    outcomes = [sampler, *forecasts, *decodes]
    fresh = [*([] if "sample" in cached else [sampler]), *([] if "decode" in cached else decodes)]

    lines = [words for words in ("Approximate:", "Not exact but", "Nearly exact:") if words in body]
    unknown = "effect on the result is not known" in body
    assert ("No picture was made" in verdict) == (not saves_picture)
    if saves_picture:
        assert ("The picture is exact" in verdict) == (not lines and not unknown and bool(decodes))
        assert not lines or lines[0].lower().rstrip(":") in verdict
    assert bool(lines) == any(each.fidelity != Fidelity.EXACT for each in outcomes)
    for line in body.splitlines():
        assert not ("Exact." in line and re.search("bf16|fp16|mixed|tiles", line))
    assert result.notice.startswith(verdict)
    assert ("padded weight" in result.notice) == any(each.used for each in fresh)
    assert ("is not used" in result.notice) == any(each.aside for each in fresh)
    assert ("warning" in result.notice) == ("Warning:" in body)
    assert all(step.text in text for each in outcomes for step in each.advice)
    assert not re.search(r"saved|helped|\bgain|Nothing to change|as fast", text + result.notice)
    assert not re.search(r"\[\d|policy|fast path|None|nan", text, re.IGNORECASE)


def test_the_time_of_every_noticeable_node_is_listed_and_the_first_step_is_about_the_longest():
    elapsed = {"load": 3.0, "sample": 12.0, "decode": 25.0, "save": 0.3, "tune": 0.3}
    advice = {"advice": [Advice("Do this.")]}
    text = written(
        TUNED | {"decode": {**TUNED["decode"], "class_type": "NinodesVAEDecode"}},
        trace={"elapsed": elapsed},
        sample=[sampled(**advice)],
    )
    assert text.split("\n\n")[1].splitlines() == [
        "Where the time went, of 41 s:",
        "  VAEDecode: 25 s (62%)",
        "  KSampler: 12 s (30%)",
        "  CheckpointLoaderSimple: 3.0 s (7%)",
        "  All other nodes: 0.6 s (1%)",
    ]
    assert re.search('1. "VAEDecode": Set precision to mixed.*\n  2. "KSampler": Do this.', text)
