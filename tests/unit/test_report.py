import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ninodes.accuracy import MIXED_WORDS
from rocm_ninodes.doctor.account import Account
from rocm_ninodes.doctor.report import NOTHING, report
from rocm_ninodes.doctor.stages import Trace, stages_of
from rocm_ninodes.records.outcome import RunOutcome
from rocm_ninodes.sampling.advice import CLOSE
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
    return Kind(plain, outputs=OUTPUTS[plain], is_output=plain == "Save", lazy=lazy, **packs.get(name, {}))


GRAPH = {
    "load": node("CheckpointLoaderSimple"),
    "sample": node("NinodesKSampler", model=["load", 0]),
    "decode": node("NinodesVAEDecode", samples=["sample", 0], vae=["load", 2]),
    "save": node("Save", images=["decode", 0]),
}


def sampled(figures=None, **changes):
    fields = {"work": "20 steps on [1, 4, 8, 8]", "precision": "fp32", "seconds": 4.0}
    return RunOutcome("NinodesKSampler", figures={"steps": 20, **(figures or {})}, **fields | changes)


def decoded(name="NinodesVAEDecode", **changes):
    fields = {"precision": "fp32", "seconds": 1.5, "peak_bytes": 1 << 30, "size": [1, 1, 1024, 768]}
    return RunOutcome(name, **fields | changes)


def forecast(miss, **changes):
    figures = {"real": 10, "forecast": 10} | ({} if miss is None else {"miss": miss})
    return RunOutcome("NinodesForecastSteps.sample", seconds=3.9, figures=figures, **changes)


def through(kind, sampler="NinodesKSampler"):
    return {"patch": node(kind, model=["load", 0]), "sample": node(sampler, model=["patch", 0])}


def written(nodes=None, cached=(), kernels_off=None, trace=None, **outcomes):
    outcomes = {key: each for key, each in {"sample": [sampled()], "decode": [decoded()], **outcomes}.items() if each}
    prompt = TypedPrompt(GRAPH | (nodes or {}), catalog)
    saves = [key for key, kind in prompt.kinds.items() if kind.is_output]
    stages = stages_of(Trace(prompt, saves, outcomes, outcomes.keys() - set(cached), **trace or {}))
    return report(Account(stages, True, kernels_off)).text


def test_a_good_run_has_a_verdict_each_node_and_nothing_to_change():
    assert written().split("\n\n") == [
        "The picture is exact. What helped: ROCm's own decoder.",
        "KSampler: 4.0 s, 0.0 MB of extra memory.\n  Sampled 20 steps in fp32.",
        "VAEDecode: 1.5 s, 1.00 GB of extra memory.\n  Decoded 1 picture at 1024x768 pixels with precision fp32. "
        "What helped: ROCm's own decoder. Exact.",
        NOTHING,
    ]


def test_a_decode_that_lost_to_stock_did_not_help_and_its_advice_can_be_followed_with_the_switch():
    slower = decoded(figures={"times as long as stock": 1.8}, advice=["Set precision to bf16."])
    text = written(decode=[slower], trace={"switched": {"decode"}})
    assert ("own decoder" in text, "Settings" in text) == (False, False)
    assert "(first swap it for its ROCm twin, which the node's menu does): Set precision to bf16." in text


FUSED = {"choices": {"fused attention": 40}, "figures": {"seconds saved": 30, "seconds saved by fused attention": 21}}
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
        written(through("EasyCache"), sample=[sampled({"step caches": 0})]),
        ["The picture is exact.", "skipped no step"],
    ),
    "a cache that skipped": (
        written(through("EasyCache"), sample=[sampled({"step caches": 7})]),
        ['approximate, because of "EasyCache"', "skipped 7 steps"],
    ),
    "an unseen cache": (written(through("EasyCache", "KSampler"), sample=[]), [UNKNOWN, "may have skipped steps"]),
    "another pack's unseen patch": (written(through("TheirTeaCache", "KSampler"), sample=[]), [UNKNOWN, '"TeaCache"']),
    "another pack's code": (written(sample=[sampled({"unknown patches": 1})]), [UNKNOWN]),
    "another pack's sampler": (
        written({"sample": node("TheirSampler", model=["load", 0])}, sample=[]),
        [UNKNOWN, 'Put ROCm Tune Model before "Sampler"'],
    ),
    "a forecast that missed": (
        written(through("NinodesForecastSteps"), sample=[forecast(0.5, advice=["Lower speed."]), sampled()]),
        ['approximate, because of "ForecastSteps".', "KSampler: 4.0 s", '1. "ForecastSteps": Lower speed.'],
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
        written(decode=[decoded(weights_in="bf16", advice=["Load it."])]),
        ["is not exact", "loaded in bf16", '1. "VAEDecode": Load it.'],
    ),
    "blended": (written(decode=[decoded(route="blended", reason="it is large")]), ["approximate", "it is large"]),
    "stock's tiles": (
        written({"decode": {**GRAPH["decode"], "class_type": "VAEDecodeTiled"}}, decode=[]),
        [UNKNOWN, "may have blended tiles", 'Swap "VAEDecodeTiled"'],
    ),
    "a tuned VAE in a stock node": (
        written(TUNED, decode=[decoded("NinodesTuneVAE.decode", advice=["Set precision to fp32."])] * 2),
        ["VAEDecode: 3.0 s", '1. "VAEDecode" (its precision is set in "TuneVAE"): Set precision to fp32.'],
    ),
    "fused attention": (
        written(sample=[sampled(**FUSED)], decode=[decoded(route="stock", reason="it is new", **FUSED)]),
        ["What helped: fused attention. Timed", "saved about 60 s", "About 30 s saved, 21 s of it by fused attention."],
    ),
    "no kernels": (written(kernels_off="Triton is missing: install it"), ["because Triton is missing: install it."]),
    "a long run": (
        written(sample=[sampled(seconds=60)], decode=[decoded(seconds=60)]),
        ['put ROCm Forecast Steps before "KSampler"', "try precision mixed"],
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


SAVINGS = st.sampled_from([{}, {}, {"choices": {"contiguous heads": 2}}, FUSED])
TROUBLE = st.sampled_from([{}, {}, {"warnings": ["redone"]}, {"warnings": ["slow"], "advice": ["Set precision."]}])
SECONDS = st.sampled_from([0.5, 60.0])
SAMPLERS = st.builds(
    lambda savings, patches, trouble, **fields: sampled(
        savings.get("figures", {}) | patches, choices=savings.get("choices", {}), **trouble, **fields
    ),
    SAVINGS,
    st.sampled_from([{}, {}, {"step caches": 0}, {"step caches": 3}, {"unknown patches": 1}]),
    TROUBLE,
    precision=st.sampled_from(["fp32", "bf16"]),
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
        assert ("The picture is exact" in verdict) == (not lines and not unknown)
        assert not lines or lines[0].lower().rstrip(":") in verdict
        assert ("not known" in verdict) == (unknown and "Approximate:" not in lines)
    assert ("Approximate:" in lines) == any(each.approximate for each in outcomes)
    assert lines or all(each.exact for each in outcomes)
    for line in body.splitlines():
        assert not ("Exact." in line and re.search("bf16|fp16|mixed|tiles", line))
    assert ("saved" in text) == ("saved" in verdict) == any("seconds saved" in each.figures for each in fresh)
    assert ("fused attention" in verdict) == any("fused attention" in each.choices for each in fresh)
    assert ("warning" in verdict) == ("Warning:" in body)
    missed = any(not each.figures.get("miss", 0) <= CLOSE for each in forecasts)
    assert ("lower speed" in text) == missed
    assert all(step in text for each in outcomes for step in each.advice)
    assert NOTHING not in text or not (missed or unknown or "Warning" in text or "Next steps" in text)
    assert "try precision mixed" not in text or not ("Set precision" in text or "Approximate:" in text)
    assert not re.search(r"\[\d|policy|fast path|None|nan", text, re.IGNORECASE)
