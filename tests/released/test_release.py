"""What the docs of 0.1.0 show keeps working, and what it stored opens. Nothing in this folder is recorded again."""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys

import interface
import pytest
import torch
from places import CAPTURES, ROOT
from plain_vaes import PlainKL, noise, run_engine

from rocm_ninodes.bench.results import load_results, regressions
from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.doctor.findings import as_text, examine
from rocm_ninodes.kernels import cache
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.ledger.entries import read_ledger
from rocm_ninodes.ledger.trace import read_trace
from rocm_ninodes.store import Store

FOLDER = ROOT / "tests" / "released"
RELEASE, STORED = json.loads((FOLDER / "0.1.0.json").read_bytes()), FOLDER / "stored"


CALLS = {
    "cli.main": "argv",
    "hardware.describe": "device",
    "policy.policy_for": "hardware environ",
    "vae.networks.find_network": "names direction",
    "vae.plan.make_plan": "job policy tile_size",
    "vae.plan.best_plan": "job policy tile_size",
    "vae.engine.run_plan": "plan weights x device output_device store algorithm kernels prepare finish on_progress",
    "store.store_for": "hardware",
    "kernels.launch.kernels_for": "hardware device dtype checkpoint mixed",
    "capture.replay.replay": "path settings",
    "doctor.findings.examine": "device comfyui recent dynamic_vram",
}


def test_every_name_in_the_table_of_the_docs_is_there_and_takes_its_released_calls():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("| Module of `rocm_ninodes`")[2]
    rows = re.findall(r"^\| (`.*`) \| (`.*`) \|$", page.partition("\n\n")[0], re.MULTILINE)
    assert len(rows) >= 7
    for modules, names in rows:
        for module, own in zip(re.findall("`(.+?)`", modules), names.split(";"), strict=True):
            assert set(re.findall("`(.+?)`", own)) <= set(dir(importlib.import_module(f"rocm_ninodes.{module}")))
    for path, expected in CALLS.items():
        module, _, name = path.rpartition(".")
        found = inspect.signature(getattr(importlib.import_module(f"rocm_ninodes.{module}"), name)).parameters
        assert " ".join(found).startswith(expected), path


def test_importing_the_package_installs_no_import_hook():
    code = "import sys; before = list(sys.meta_path); import rocm_ninodes.cli; sys.exit(sys.meta_path != before)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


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
    files = [next((STORED / "kernels").glob(f"*.{suffix}")) for suffix in ("hsaco", "json", "entry")]
    monkeypatch.setattr(cache, "_paths", lambda *key: files)  # the key follows the source, which has changed since
    entry = cache.read(VARIANTS[manifest["kernels"][3]["name"]], "gfx1151", STORED)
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
        (each["type"], each.get("widgets_values")) for each in before if each["type"] != "NinodesReport"
    ]
