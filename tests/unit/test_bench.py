import copy
import itertools
import json
import re
from statistics import mean, median

import numpy as np
import pytest
import torch
from places import ROOT

from rocm_ninodes.accuracy import bound_for
from rocm_ninodes.bench.cases import CASES, SIZES, Setup
from rocm_ninodes.bench.forecasting import with_fewer_steps, with_forecast
from rocm_ninodes.bench.report import render
from rocm_ninodes.bench.results import baseline_of, load_results, regressions
from rocm_ninodes.bench.targets import judge
from rocm_ninodes.bench.workflows import seeded_files
from rocm_ninodes.comparison.judging import is_slower, likeness_of
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.twins import is_link

RECORDED = sorted((ROOT / "benchmarks" / "results").glob("*.json"))


@pytest.fixture
def results():
    return next(each for each in map(load_results, RECORDED) if "decode-512" in each["cases"])


def decode_of(results, variant):
    return results["cases"]["decode-512"]["variants"][variant]["nodes"]["decode"]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CASES)
def test_every_case_is_a_closed_graph_on_files_that_can_be_seeded(name, size):
    case, known = CASES[name](Setup(size, True, "bf16")), (ROOT / "nodes" / "probe" / "seeded.py").read_text()
    workflows = [variant.workflow for variant in case.variants.values()]
    assert case.variants["stock"] != case.variants["ours"]
    assert all(f'"{file}"' in known for file in seeded_files(workflows))
    for workflow in workflows:
        sources = {value[0] for each in workflow.values() for value in each["inputs"].values() if is_link(value)}
        assert {*sources, *case.measured} <= workflow.keys()


def test_targets_are_judged_only_where_they_can_be(results):
    def statuses(*conditions):
        return {row["text"]: row["status"] for row in judge(results["cases"], set(conditions))}

    text = "decode 512: speed against stock"
    assert statuses("cpu", "full size")[text] == "met"
    assert {status for name, status in statuses("cpu", "full size").items() if "gfx1151" in name} == {
        "not measurable here"
    }
    assert set(statuses("cpu").values()) == {"not measurable here"}
    decode_of(results, "ours")["seconds"] = decode_of(results, "stock")["seconds"]
    assert statuses("cpu", "full size")[text] == "missed"


@pytest.mark.parametrize(
    ("ours", "stock", "memory", "status"),
    [
        ([10.4] * 3, 1, 1, 0),
        ([10.8] * 3, 1, 1, 1),
        ([9, 10.8, 12], 1, 1, 0),
        ([13] * 3, 1.3, 1, 0),
        ([10] * 3, 1, 1.2, 1),
    ],
    ids=["under 5%", "over 5%", "within the noise", "a slower machine", "more memory"],
)
def test_compare_fails_only_on_a_real_regression(cli, tmp_path, results, ours, stock, memory, status):
    decode_of(results, "ours").update(seconds=[10, 10, 10.1], peak_bytes=[2**30] * 3)
    new = copy.deepcopy(results)
    decode_of(new, "ours").update(seconds=ours, peak_bytes=[memory * 2**30] * 3)
    decode_of(new, "stock")["seconds"] = [stock * each for each in decode_of(new, "stock")["seconds"]]
    for name, each in (("old", results), ("new", new)):
        (tmp_path / name).write_text(json.dumps(each), encoding="utf-16")
    assert cli("bench", "compare", tmp_path / "old", tmp_path / "new")[0] == status


@pytest.fixture
def unchanged():
    return json.loads((ROOT / "benchmarks" / "unchanged_runs.json").read_bytes())


def test_compare_seldom_cries_wolf_on_unchanged_code_and_still_bites(unchanged):
    benchmarks = [(unchanged["ours"][at : at + 3], median(unchanged["stock"][at : at + 3])) for at in range(0, 120, 3)]

    def alarms(slowdown):
        return mean(
            is_slower(old, [slowdown * each for each in new], after / before)
            for (old, before), (new, after) in itertools.permutations(benchmarks, 2)
        )

    assert alarms(1) <= 0.05
    assert alarms(1.5) >= 0.8


@pytest.mark.parametrize("runs", [3, 7])
def test_the_ledgers_gate_seldom_cries_wolf_on_unchanged_code_and_still_bites(unchanged, runs):
    # The two sides of a fixture take turns.
    windows = [unchanged["ours"][at : at + 2 * runs] for at in range(121 - 2 * runs)]
    assert mean(is_slower(each[::2], each[1::2]) for each in windows) <= 0.05
    assert mean(is_slower(each[::2], [2 * run for run in each[1::2]]) for each in windows) >= 0.8


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"magic": 1}, "not a results file"),
        ({"format": 2}, "has format 2"),
        ({"cases": {"a": {}}}, "is damaged"),
        ({"cases": {}}, "share no case"),
        ({"machine": {"device": "another"}}, "Use one machine"),
    ],
)
def test_results_that_cannot_be_compared_are_refused(cli, tmp_path, results, change, words):
    (tmp_path / "old").write_text(json.dumps(results)), (tmp_path / "new").write_text(json.dumps(results | change))
    status, output = cli("bench", "compare", tmp_path / "old", tmp_path / "new")
    assert status == 2
    assert words in output


def test_the_report_stands_alone_and_keeps_text_as_text(results):
    attack, case = '"><script src=http://x></script>', results["cases"]["decode-512"]
    case.update(title=attack, weights=attack)
    case["variants"][attack], results["machine"]["device"] = case["variants"]["ours"], attack
    page = render(results, {"decode-512": {attack: b"png"}})
    assert "<script" not in page
    assert re.findall(r'src="(\w+)', page) == ["data"]
    assert "not measured on gfx1151" in page


def test_bad_requests_are_explained_before_anything_starts(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False), monkeypatch.chdir(tmp_path)
    assert "needs a ComfyUI" in cli("bench")[1]
    assert "not a ComfyUI folder" in cli("bench", "--comfyui", tmp_path)[1]
    (tmp_path / "comfy").mkdir(), (tmp_path / "main.py").write_text("raise SystemExit('no such module')")
    (
        (tmp_path / "ui.json").write_text('{"nodes": []}'),
        (tmp_path / "other.json").write_text('{"1": {"class_type": "A", "inputs": {}}}'),
    )
    for words, expected in (
        ("--runs=2", "at least 3"),
        ("typo", "neither a file nor"),
        ("ui.json", "Export (API)"),
        ("other.json", "nothing to compare"),
        ("--python=missing", "cannot be run"),
        ("--flag=--cpu", "no such module"),
    ):
        assert expected in cli("bench", "--comfyui", tmp_path, words)[1]


def test_a_forecast_goes_before_every_sampler_and_fewer_steps_divides_every_count():
    workflow = {
        "count": node("PrimitiveInt", value=20),
        "first": node(
            "NinodesKSamplerAdvanced", model=["load", 0], steps=["count", 0], start_at_step=0, end_at_step=10
        ),
        "guider": node("BasicGuider", model=["load", 0]),
        "sigmas": node("BasicScheduler", model=["load", 0], steps=30),
        "split": node("SplitSigmas", step=12),
    }
    forecast, fewer = with_forecast(workflow, 4), with_fewer_steps(workflow, 4)
    assert [key for key, each in forecast.items() if each["inputs"].get("model") == ["load", 0]] == [
        "sigmas",
        "forecast for first",
        "forecast for guider",
    ]
    counts = [value for each in fewer.values() for name, value in each["inputs"].items() if "step" in name]
    assert counts == [5, 0, 2, 7, 3]


@pytest.mark.parametrize(
    ("change", "precisions", "samples", "words"),
    [
        (lambda x: x + 5e-5, ["fp32"], False, None),
        (lambda x: x + 5e-4, ["fp32"], False, "largest difference"),
        (lambda x: x + 5e-4, ["mixed"], False, None),
        (lambda x: x + 5e-3, ["fp32", "bf16"], False, None),
        (lambda x: x + 5e-2, ["bf16"], False, "mean difference"),
        (lambda x: x + 2e-2, ["bf16"], True, None),
        (lambda x: x[::-1], ["bf16"], True, "root mean square difference"),
        (lambda x: x * 0, ["bf16"], True, "root mean square difference"),
        (lambda x: np.where(x > 0.9, np.nan, x), ["bf16"], True, "NaN"),
        (lambda x: x[1:], ["fp32"], False, "shape"),
        (lambda x: None, ["fp32"], False, "another kind"),
    ],
)
def test_a_result_is_judged_by_a_bound_that_suits_its_precisions(change, precisions, samples, words):
    pixels = np.random.default_rng(0).random((32, 32, 3))
    result = None if (changed := change(pixels)) is None else torch.tensor(changed.copy())
    bound = bound_for(precisions, []) if samples else bound_for([], precisions)
    fault = likeness_of(result, torch.tensor(pixels), bound).fault
    assert words in fault if words else fault is None


def told(results):
    targets = judge(results["cases"], {"cpu", "full size"})
    page = render({**results, "targets": targets}, {})
    return {row["status"] for row in targets if row["text"].startswith("decode 512")}, page


def test_a_wrong_result_misses_every_target_of_its_case_on_any_device(results):
    old = copy.deepcopy(results)
    decode_of(results, "ours")["fault"] = "gave NaN or infinity"
    statuses, page = told(results)
    assert (statuses, "OUR RESULT IS WRONG" in page, "as fast" in page) == ({"missed"}, True, False)
    assert {row["status"] for row in judge(results["cases"], {"cuda"}) if "decode 512" in row["text"]} == {"missed"}
    assert regressions(old, results) == ["decode-512: decode (ours) gave NaN or infinity"]


def test_a_fallback_is_named_and_meets_nothing(results):
    decode_of(results, "ours")["route"] = "ours"
    old = copy.deepcopy(results)
    decode_of(results, "ours").update(route="stock", reason="it has a hook")
    statuses, page = told(results)
    assert (statuses, "s code, because it has a hook" in page) == ({"missed"}, True)
    assert regressions(old, results) == ["decode-512, ours, decode: it now runs stock's code"]


def test_noise_is_no_gain_and_only_like_is_compared_with_like(results):
    decode_of(results, "stock")["seconds"], decode_of(results, "ours")["seconds"] = [8, 12.8, 22.9], [9.9, 10, 10.1]
    page = told(results)[1]
    assert page.index("in runs that are too noisy to tell which is faster") < page.index("<table")
    unsaid = ("1.28x", "1.28 times", "as long as", "gfx1151, ", "decode 1024", "no difference")
    assert [words for words in unsaid if words in page] == []
    decode_of(results, "stock")["seconds"] = [9.8, 10.1, 10.2]
    assert "ROCm took as long as stock" in told(results)[1]
    labels = ["stock", "stock, unfolding", "ours, unfolding", "ours, bf16", "ours, 169 frames"]
    assert [baseline_of(each, labels) for each in labels] == [None, None, "stock, unfolding", "stock", None]


@pytest.mark.parametrize(("factor", "choices", "found"), [(1.04, {}, 0), (1.06, {}, 1), (1.5, {"direct": 1}, 0)])
@pytest.mark.parametrize("name", ["operations", "bytes", "waits"])
def test_compare_holds_the_5_percent_rule_on_counts(results, name, factor, choices, found):
    decode_of(results, "ours").update(counts={name: 1000}, choices=[{}])
    new = copy.deepcopy(results)
    decode_of(new, "ours").update(counts={name: 1000 * factor}, choices=[choices])
    assert len(regressions(results, new)) == found
