import pytest

from rocm_ninodes.accuracy import MIXED_WORDS
from rocm_ninodes.doctor.report import NOTHING, Node, report
from rocm_ninodes.records.outcome import RunOutcome


def decode(**changes):
    fields = {"work": "exact KL decode", "precision": "fp32", "seconds": 1.5, "peak_bytes": 1 << 30}
    return Node("My decode", "NinodesVAEDecode", [RunOutcome("NinodesVAEDecode", **fields | changes)])


def sampler(*inner, **changes):
    fields = {"work": "20 steps", "precision": "bf16", "seconds": 4.0, "figures": {"steps": 20}}
    return Node("Stage 1", "NinodesKSampler", [*inner, RunOutcome("NinodesKSampler", **fields | changes)])


def test_a_good_run_has_a_verdict_each_node_and_nothing_to_change():
    assert report([sampler(), decode()], True).split("\n\n") == [
        "The picture is exact. 1 of 2 nodes took a ROCm fast path; they ran for 5.5 s in all.",
        "Stage 1: 4.0 s, 0.0 MB of extra memory.\n  Stock's speed, because no exact saving applies to this model here: "
        "20 steps in bf16. Exact, up to 16-bit rounding.",
        "My decode: 1.5 s, 1.00 GB of extra memory.\n  Fast path: exact KL decode in fp32. Exact.",
        NOTHING,
    ]


FORECAST = RunOutcome("NinodesForecastSteps.sample", work="half", seconds=3.9, figures={"forecast": 10})
INNER = RunOutcome("NinodesTuneVAE.encode", work="exact encode", seconds=1)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([Node("Decode", "VAEDecode")], ["No ROCm node ran", '1. Replace "Decode"']),
        ([decode(route="blended", reason="it is large")], ['not exact, because of "My decode"', "because it is large"]),
        ([decode(precision="mixed")], ["not exact", MIXED_WORDS]),
        ([decode(weights_in="bf16")], ["not exact", "loaded in bf16"]),
        ([sampler(FORECAST)], ["not exact", "1 of 1 nodes", "for 4.0 s", "Approximate."]),
        ([sampler(figures={"step caches": 1})], ["not exact"]),
        ([decode(), Node("Cache", "EasyCache")], ['not exact, because of "Cache"']),
        ([sampler(), Node("Tiles", "VAEDecodeTiled")], ['not exact, because of "Tiles"']),
        (
            [sampler(warnings=["redone"], advice=["Set bf16."])],
            ["a warning", "Warning: redone", '"Stage 1": Set bf16.'],
        ),
        ([Node("A", "NinodesVAEDecode", decode(route="blended").outcomes, True)], ["from its cache", "not exact"]),
        ([sampler(), Node("B", "NinodesVAELoader")], ["B: did not run"]),
        ([Node("I2V", "WanImageToVideo", [INNER, INNER])], ["I2V: 2.0 s", "Fast path: exact encode"]),
        ([sampler(seconds=60)], ['put ROCm Forecast Steps before "Stage 1"']),
        ([decode(seconds=60)], ["try precision mixed"]),
        ([Node("Theirs\n", "Theirs", foreign_sampler=True)], ['Put ROCm Tune Model before "Theirs "']),
    ],
)
def test_the_words_follow_from_the_run_and_the_graph(nodes, words):
    text = report(nodes, True)
    assert all(each in text for each in words), text


def test_there_are_at_most_three_steps_and_none_that_does_not_apply():
    text = report([decode(advice=["Close it."]), *(Node(str(n), "KSampler") for n in range(5))], False, ["Get Triton."])
    assert [line[:12] for line in text.splitlines()[-3:]] == ['1. "My decod', "2. Get Trito", '3. Replace "']
    assert report([decode(seconds=60), sampler(seconds=60, figures={"steps": 4})], False).endswith(NOTHING)
    assert report([sampler()], True, ["Get Triton."]).endswith(NOTHING)
