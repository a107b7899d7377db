import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ninodes.accuracy import MIXED_WORDS
from rocm_ninodes.records.outcome import Advice, Aside, Fidelity, Gain, RunOutcome, Steps, set_precision
from rocm_ninodes.report.account import Account
from rocm_ninodes.report.stages import Trace, stages_of
from rocm_ninodes.report.wording import NOTHING, report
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
    steps, gains = Steps(20, 10, 10, miss=miss), [Gain("forecast steps", counted=True)]
    return RunOutcome("any name", "forecast", "NinodesKSampler", seconds=3.9, steps=steps, gains=gains, **changes)


def through(kind, sampler="NinodesKSampler"):
    return {"patch": node(kind, model=["load", 0]), "sample": node(sampler, model=["patch", 0])}


def written(nodes=None, cached=(), trace=None, account=None, **outcomes):
    outcomes = {key: each for key, each in {"sample": [sampled()], "decode": [decoded()], **outcomes}.items() if each}
    prompt = TypedPrompt(GRAPH | (nodes or {}), catalog)
    saves = [key for key, kind in prompt.kinds.items() if kind.is_output]
    stages = stages_of(Trace(prompt, saves, outcomes, outcomes.keys() - set(cached), **trace or {}))
    return report(Account(stages, on_gpu=True, **account or {})).text


def test_a_good_run_has_a_verdict_each_node_and_nothing_to_change():
    assert written(decode=[decoded(gains=[Gain("ROCm's own decoder", 1.0)])]).split("\n\n") == [
        "The picture is exact. What helped: ROCm's own decoder. By times taken on this device, about 1.0 s were saved.",
        "KSampler: 4.0 s, 0.0 MB of extra memory.\n  Sampled 20 steps in fp32.",
        "VAEDecode: 1.5 s, 1.00 GB of extra memory.\n  Decoded 1 picture at 1024x768 pixels with precision fp32. "
        "What helped: ROCm's own decoder (about 1.0 s). Exact.",
        NOTHING,
    ]


FUSED = {"gains": [Gain("fused attention", 21), Gain("padded weight", 9)]}
UNTIMED = {"gains": [Gain("prompt projections reused"), Gain("padded weight", 0.001)]}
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
    "a gain that was not timed": (
        written(sample=[sampled(**UNTIMED)]),
        ["No gain was measured", "no gain measured: prompt projections reused and padded weight."],
    ),
    "a lost gain": (written(sample=[sampled(**LOST)]), ["A gain was lost: fused attention is not used, because it"]),
    "a precision that the switch lacks": (
        written(STOCK, account={"switch_on": True}, decode=[decoded(advice=[set_precision("bf16")])]),
        ["(first swap it for its ROCm twin, which the node's menu does): Set precision to bf16."],
    ),
    "a forecast that missed": (
        written(through("NinodesForecastSteps"), sample=[forecast(0.5, advice=[Advice("Lower.", "speed")]), sampled()]),
        ['approximate, because of "ForecastSteps".', "KSampler: 4.0 s", '1. "ForecastSteps": Lower.'],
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
        ["VAEDecode: 3.0 s", '1. "VAEDecode" (its precision is set in "TuneVAE"): Set precision to fp32.'],
    ),
    "fused attention": (
        written(sample=[sampled(**FUSED)], decode=[decoded(route="stock", reason="it is new", **FUSED)]),
        ["What helped: fused attention and padded weight.", "about 60 s were saved", "fused attention (about 21 s)"],
    ),
    "no kernels": (written(account={"kernels_off": "Triton is missing"}), ["because Triton is missing."]),
    "a long run": (
        written(sample=[sampled({"forecastable": True}, seconds=60)], decode=[decoded(seconds=60)]),
        ['put ROCm Forecast Steps before "KSampler"', "Set precision to mixed"],
    ),
    "a clip": (written(decode=[decoded(size=[1, 81, 640, 480])]), ["1 clip of 81 frames at 640x480 pixels"]),
    "a title with a line break": (
        written({"sample": {**GRAPH["sample"], "_meta": {"title": "A\nB"}}}),
        ["\nA B: 4.0 s"],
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


SAVINGS = st.sampled_from([{}, {}, UNTIMED, FUSED, LOST])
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
    text = written(nodes, cached, sample=[*forecasts, sampler], decode=decodes)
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
    assert ("fused attention" in verdict) == ("saved" in verdict) == any(each.gains == FUSED["gains"] for each in fresh)
    assert "reused" not in verdict
    assert ("warning" in verdict) == ("Warning:" in body)
    assert all(step.text in text for each in outcomes for step in each.advice)
    assert NOTHING not in text or not (unknown or re.search("Warning|Next steps|lost|not checked", text))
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
        "  VAEDecode: 25 s, 62%",
        "  KSampler: 12 s, 30%",
        "  CheckpointLoaderSimple: 3.0 s, 7%",
        "  All other nodes: 0.6 s, 1%",
    ]
    assert re.search('1. "VAEDecode": Set precision to mixed.*\n2. "KSampler": Do this.', text)
