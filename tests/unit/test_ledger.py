import dataclasses
import json
import re
import shutil

import pytest
import yaml
from places import ROOT
from plain_vaes import hardware

from rocm_ninodes.doctor import findings
from rocm_ninodes.ledger import arithmetic
from rocm_ninodes.ledger.entries import read_ledger
from rocm_ninodes.ledger.metrics import MACHINE, WORKLOAD
from rocm_ninodes.ledger.trace import read_trace, write_trace
from rocm_ninodes.operations.convolution import winograd
from rocm_ninodes.vae import layers

LEDGER = ROOT / "proven_optimizations.yaml"
ENTRIES = read_ledger(LEDGER)


def test_every_entry_is_proven_or_claims_nothing(cli):
    status, output = cli("prove", "--no-tests")
    assert status == 0, output
    assert (output.count("proven  "), output.count("schema only")) == (12, len(ENTRIES) - 12)
    assert "not run again" not in output


def test_every_cited_file_and_test_exists_and_every_metric_is_documented():
    for entry in ENTRIES:
        for path, _, name in (test.partition("::") for test in entry["tests"]):
            assert f"def {name}(" in (ROOT / path).read_text(encoding="utf-8")
    assert findings.machine_metrics(hardware()).keys() == MACHINE.keys()
    assert not MACHINE.keys() & WORKLOAD.keys()


@pytest.fixture
def prove(cli, tmp_path):
    """Proves a copy of the first entry, after changing it or its optimized trace."""

    def run(change=None, trace=lambda each: {}, flags=("--no-tests",), body="..."):
        entry = {**ENTRIES[0], "captures": [], "tests": ["t.py::test_it"], **(change or {})}
        (tmp_path / "t.py").write_text(f"def test_it(): {body}")
        shutil.copytree(ROOT / "benchmarks" / "fixtures", tmp_path / "benchmarks" / "fixtures", dirs_exist_ok=True)
        path = tmp_path / ENTRIES[0]["fixture_pair"]["optimized_db"]
        write_trace(path, dataclasses.replace(read_trace(path), **trace(read_trace(path))))
        (tmp_path / "ledger.yaml").write_text(yaml.safe_dump({"format": 1, "optimizations": [entry]}))
        return cli("prove", tmp_path / "ledger.yaml", *flags)

    return run


CLAIM, PAIR = ENTRIES[0]["measured_speedup_range"], ENTRIES[0]["fixture_pair"]
EMPTY = ROOT / "tests" / "released" / "stored" / "trace-without-operations.db"
EMPTY_IN_FORMAT_1 = {
    "fixture_pair": PAIR | {"baseline_db": str(EMPTY.with_name("trace.db")), "optimized_db": str(EMPTY)},
    "measured_speedup_range": CLAIM | {"device": read_trace(EMPTY).metadata["device"]},
    "preconditions": [{"metric": "flops", "op": ">", "threshold": 0}],
}


@pytest.mark.parametrize(
    ("change", "trace", "words"),
    [
        ({"fixture_pair": PAIR | {"baseline_db": "t.py"}}, None, "gate 1"),
        ({"fixture_pair": PAIR | {"description_md": "none"}}, None, "gate 1"),
        ({"measured_speedup_range": CLAIM | {"device": "gfx1151"}}, None, "gate 1"),
        ({"preconditions": [{"metric": "is_gfx1151", "op": "==", "threshold": 1}]}, None, "gate 1"),
        (None, lambda each: {"runs": each.runs[:2]}, "gate 1"),
        (None, lambda each: {"operations": []}, "has no operations"),
        (EMPTY_IN_FORMAT_1, None, "gate 2"),
        (None, lambda each: {"runs": [(seconds / 1000, peak) for seconds, peak in each.runs]}, "gate 2"),
        (None, lambda each: {"output": [value + 0.01 for value in each.output]}, "gate 3"),
        (None, lambda each: {"output": each.output[1:]}, "gate 3"),
        ({"measured_speedup_range": CLAIM | {"low": 50, "high": 60}}, None, "gate 4"),
        (None, lambda each: {"runs": [(seconds, 2**33) for seconds, _ in each.runs]}, "gate 4"),
        ({"tests": ["t.py::test_other"]}, None, "gate 5"),
        ({"tests": [f"{__file__}::test_the_schema_is_checked"]}, None, "gate 5"),
        (None, lambda each: {"operations": each.operations[:9]}, "stale, because today's code does another amount"),
        ({"captures": ["t.py"]}, None, "gate 5"),
    ],
)
def test_each_gate_rejects_a_bad_case(prove, change, trace, words):
    assert prove()[0] == 0
    status, output = prove(change, trace or (lambda each: {}))
    assert status == 1
    assert words in output


@pytest.mark.parametrize(
    "change",
    [
        {"technique": ""},
        {"bottleneck_type": "vibes"},
        {"failure_modes": []},
        {"preconditions": [{"metric": "luck", "op": ">", "threshold": 1}]},
        {"measured_speedup_range": CLAIM | {"low": 0.5}},
        {"fixture_pair": None},
        {"captures": "one"},
        {"status": "reported"},
    ],
    ids=str,
)
def test_the_schema_is_checked(prove, change):
    status, output = prove(change)
    assert status == 2
    assert "breaks its schema" in output


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("...", 0, "1 of 1 tests ran"),
        ("assert 0", 1, "test_it fails"),
        ("...\n1 / 0", 1, "test_it fails"),
        ("...\nimport comfy", 0, "0 of 1 tests ran"),
    ],
)
def test_the_named_tests_run_where_they_can(prove, body, status, words):
    found, output = prove(flags=(), body=body)
    assert (found, words in output) == (status, True), output


@pytest.mark.parametrize("change", ["a move", "a constant", "a matrix"])
def test_a_proof_is_tied_to_the_arithmetic_and_not_to_where_it_is_written(prove, monkeypatch, change):
    monkeypatch.setattr(arithmetic, "_today", arithmetic._today.__wrapped__)
    if change == "a move":
        code = winograd.prepare_product.__code__.replace(co_filename="elsewhere.py", co_name="renamed")
        monkeypatch.setattr(winograd.prepare_product, "__code__", code)
    elif change == "a constant":
        monkeypatch.setattr(layers, "GROUP_EPSILON", 1.001e-6)
    else:
        monkeypatch.setattr(
            winograd, "filter_transform", lambda upsample, own=winograd.filter_transform: -own(upsample)
        )
    status, output = prove()
    assert (status, "stale" in output) == ((0, False) if change == "a move" else (1, True))


def test_the_doctor_needs_no_gpu_and_no_comfyui(cli, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(ROOT / "data" / "captured" / "format-1"))
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "/home/someone/x")
    report = json.loads(cli("doctor", "--json")[1])
    assert report["advice"][0]["text"].startswith("Every node will fail: ROCM_NINODES_MEMORY_GB")
    assert all(each["source"] for each in report["advice"])
    assert "someone" not in json.dumps(report)
    assert "NinodesVAEDecode: exact WAN 2.1 decode" in cli("doctor")[1]


def test_advice_follows_the_machine(monkeypatch):
    def advice(machine):
        monkeypatch.setattr(findings, "describe", lambda device: machine)
        monkeypatch.setattr(findings, "kernel_status", lambda *device: ("shipped", None))
        found = findings.examine()
        text = findings.as_text(found)
        assert not re.search("ledger|is_gfx1151|\n4\\. ", text)
        assert text.endswith("Nothing to change.") == (machine.arch != "gfx1151")
        return text + json.dumps(found["advice"])

    strix, other = (
        advice(hardware("gfx1151", "cuda", device=(62, 120))),
        advice(hardware("sm_90", "cuda", shared=False)),
    )
    for words in (
        "Policy: gfx1151",
        "more free memory than there is",
        "contiguous-heads, not measured",
        "one-copy-load",
        "the same memory",
    ):
        assert words in strix
        assert words not in other


def test_the_load_pair_notices_a_reader_that_mixes_up_its_tensors(monkeypatch):
    from benchmarks import pairs

    def same_place(*arguments, read=pairs.read_header):
        header = read(*arguments)
        return dataclasses.replace(header, entries=dict.fromkeys(header.entries, header.entries["layer11"]))

    with pairs.PAIRS["one-copy-load"]() as pair:
        expected = pair.baseline()
        assert pair.optimized().equal(expected)
        monkeypatch.setattr(pairs, "read_header", same_place)
        assert not pair.optimized().equal(expected)
