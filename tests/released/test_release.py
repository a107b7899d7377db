"""Programs written against 0.1.0 keep working, and what it stored opens. Nothing in this folder is recorded again."""

import importlib
import json
import shutil

import interface
import pytest
import torch
from places import CAPTURES, ROOT
from plain_vaes import PlainKL, noise, run_engine

from rocm_ninodes.bench.results import load_results, regressions
from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.doctor.findings import as_text, examine
from rocm_ninodes.kernels import cache
from rocm_ninodes.kernels.variants import RETIRED, VARIANTS
from rocm_ninodes.ledger.entries import read_ledger
from rocm_ninodes.ledger.trace import read_trace
from rocm_ninodes.moves import MOVES
from rocm_ninodes.store import Store

FOLDER = ROOT / "tests" / "released"
RELEASE, STORED = json.loads((FOLDER / "0.1.0.json").read_bytes()), FOLDER / "stored"


def assert_takes_every_old_call(name, old, new):
    positional = [each for each in new if each[1] == "POSITIONAL_OR_KEYWORD"]
    for index, (parameter, kind, default) in enumerate(old):
        if kind == "VAR_POSITIONAL" and [parameter, kind, default] not in new:  # a row of numbers has got names
            assert len(positional) > index, name
            return
        now = (
            positional[index] if kind == "POSITIONAL_OR_KEYWORD" else next(each for each in new if each[0] == parameter)
        )
        assert now[0] == parameter, name
        assert default in (None, now[2]), (name, parameter)
    known = {each[0] for each in old}
    assert all(each[0] in known or each[2] or each[1].startswith("VAR") for each in new), name


@pytest.mark.parametrize("path", RELEASE["python"])
def test_a_module_keeps_its_path_names_and_signatures(path):
    if path.endswith(("sources", "worker")):
        pytest.importorskip("triton")
    module = importlib.import_module(path)
    assert module.__name__ == ".".join(filter(None, ["rocm_ninodes", MOVES.get(path[13:], path[13:])]))
    for name, old in RELEASE["python"][path].items():
        new = interface.parameters(interface.resolve(module, name))
        if old is not None:
            assert_takes_every_old_call(name, old, new)


def test_every_move_is_of_a_released_module():
    assert {f"rocm_ninodes.{old}" for old in MOVES} <= RELEASE["python"].keys()


def test_flags_and_variables_stay():
    now = interface.flags()
    for command, arguments in RELEASE["flags"].items():
        for name, (count, choices, default) in arguments.items():
            assert now[command][name][::2] == [count, default]
            assert set(choices) <= set(now[command][name][1])
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "rocm_ninodes").rglob("*.py"))
    assert all(f'"{name}"' in source for name in RELEASE["variables"])


def test_a_capture_gets_an_outcome_and_keeps_all_that_it_had():
    capture = load_capture(next((CAPTURES / "format-1").glob("*.pkl")))
    assert (capture["outcome"]["precision"], capture["outcome"]["seconds"]) == ("fp32", capture["seconds"])
    assert capture["summary"].startswith(capture["outcome"]["work"] + " in fp32")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the sample holds oneDNN's times")
def test_stored_races_are_not_run_again(tmp_path):
    plain, latent, path = PlainKL(), noise(1, 1, 25, 25, 4), shutil.copy(STORED / "choices-v1.json", tmp_path / "a")
    expected = plain.decode(latent)
    assert (run_engine("KL decode", plain.weights, latent, store=Store(path)).output - expected).abs().max() < 1e-4
    assert path.read_bytes() == (STORED / "choices-v1.json").read_bytes()


def test_a_kernel_cache_and_its_manifest_open(monkeypatch):
    manifest = json.loads((STORED / "manifest.json").read_bytes())
    assert manifest["format"] == cache.FORMAT
    assert {each["name"] for each in manifest["kernels"]} <= {each.name for each in (*VARIANTS, *RETIRED)}
    files = [next((STORED / "kernels").glob(f"*.{suffix}")) for suffix in ("hsaco", "json", "entry")]
    monkeypatch.setattr(cache, "_paths", lambda *key: files)  # the key follows the source, which has changed since
    (entry,) = cache.compiled([VARIANTS[3]], "gfx1151", STORED)
    assert (entry.fault, entry.resources["vgpr_count"]) == (None, manifest["kernels"][3]["vgpr_count"])


def test_results_a_ledger_traces_and_a_doctors_report_open():
    results = load_results(STORED / "results.json")
    assert list(results["cases"]) == ["encode"]
    assert regressions(results, results) == []
    assert len(read_ledger(STORED / "proven_optimizations.yaml")) == 11
    assert read_trace(STORED / "trace.db").metrics()["flops"] > 0
    assert len(read_trace(STORED / "trace-without-operations.db").runs) == 7
    report = json.loads((STORED / "doctor.json").read_bytes())
    assert report["device"]["name"] in as_text(report)
    assert report.keys() <= examine().keys()


def test_a_saved_workflow_converts_both_ways(cli, tmp_path):
    assert cli("convert", STORED / "workflow.json", "-o", tmp_path / "stock.json", "--to-stock")[0] == 0
    assert cli("convert", tmp_path / "stock.json", "-o", tmp_path / "ours.json")[0] == 0
    before, after = (
        json.loads(path.read_bytes())["nodes"] for path in (STORED / "workflow.json", tmp_path / "ours.json")
    )
    assert [(each["type"], each.get("widgets_values")) for each in after] == [
        (each["type"], each.get("widgets_values")) for each in before
    ]
