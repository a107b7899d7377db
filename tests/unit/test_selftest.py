import json
import textwrap

import pytest
import torch
from places import ROOT
from plain_vaes import CPU, EAGER, hardware

from rocm_ninodes.kernels.launch import trial_key
from rocm_ninodes.selftest import paths, session, worker
from rocm_ninodes.selftest.rig import Rig
from rocm_ninodes.selftest.verdict import as_text, conclusion
from rocm_ninodes.store import store_for


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    file = tmp_path_factory.mktemp("selftest") / "report.json"
    assert session.selftest("cpu", "auto", file) == 0
    return json.loads(file.read_bytes())


def test_it_passes_on_a_cpu_and_ends_with_a_verdict(report):
    checks = report["checks"]
    assert report["format"] == 1
    assert {each["status"] for each in checks.values()} == {"passed", "skipped"}
    assert all(checks[name]["status"] == "passed" for name in ("convolution winograd", "reader", "attention of a VAE"))
    assert (
        checks["decode fp32"]["error"] < 1e-4 < checks["decode mixed"]["error"] < checks["decode plain bf16"]["error"]
    )
    assert checks["rate fp32"]["tflops"] > 0 < checks["bandwidth"]["gb_per_second"]
    assert as_text(report).endswith(report["verdict"][-1])


@pytest.mark.parametrize(
    ("arch", "mixed", "precision", "words"),
    [
        ("gfx1151", 0.5, "mixed", "2.0x as fast as auto"),
        ("gfx1151", 0.9, "auto", "not clearly faster"),
        ("gfx1100", 0.9, "fp32", "Use precision fp32"),
    ],
)
def test_mixed_is_advised_only_where_it_is_clearly_faster(report, arch, mixed, precision, words):
    timed = {"decode fp32": 1.0, "decode mixed": mixed}
    checks = {name: {**report["checks"][name], "seconds": seconds, "spread": 0.02} for name, seconds in timed.items()}
    found = conclusion({"device": {"arch": arch, "kind": "cuda"}, "checks": report["checks"] | checks})
    assert found["precision"] == precision
    assert words in found["verdict"][-1]


def test_it_survives_a_fault_and_a_hang_and_exits_1_on_a_wrong_result(cli, tmp_path, monkeypatch):
    sabotage = """
        import os, sys, time
        sys.path.insert(0, {root!r})
        from rocm_ninodes.selftest import paths, timings
        from rocm_ninodes.vae.conv import winograd

        winograd._POINTS = (1.0, -1.0, 0.0, 40.0, -40.0, 0.01, -0.01)
        paths._reader = lambda rig: os.abort()
        paths._vae_attention = lambda rig: time.sleep(999)
        paths._rewrite = lambda *arguments: 1 / 0
        timings._RUNS = 1
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(sabotage.format(root=str(ROOT))))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path)), monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(session, "CHECK_SECONDS", 20)
    status, output = cli("selftest", "--device", "cpu", "--json", tmp_path / "report.json")
    assert status == 1
    for line in ("WRONG: convolution winograd:", "CRASHED: reader:", "CRASHED: attention of a VAE: it did not end"):
        assert line in output
    assert "UNAVAILABLE: attention contiguous heads: ZeroDivisionError" in output
    assert json.loads((tmp_path / "report.json").read_bytes())["checks"]["decode fp32"]["status"] == "passed"


def test_a_device_that_does_not_exist_is_named(cli):
    status, output = cli("selftest", "--device", "abacus")
    assert (status, "The device abacus cannot be used" in output) == (2, True)


def test_a_wrong_kernel_is_told_to_the_nodes_and_a_mended_one_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("TRITON_INTERPRET", "1")
    rig, file = Rig(torch.device("cuda"), "small"), tmp_path / "results.json"
    rig.hardware = hardware("gfx1151", "cuda")
    monkeypatch.setattr(worker, "synchronize", lambda device: None)
    monkeypatch.setattr(
        paths.trial, "check", lambda variant, run, device, check=paths.trial.check: check(variant, run, CPU)
    )
    checks = [each for each in worker.all_checks() if each.name.startswith(("kernel", "attention of"))]
    monkeypatch.setattr(worker, "all_checks", lambda: [*checks[:-1], checks[-1]._replace(run=lambda rig: None)])
    for broken in ("stage", ""):
        launches = {each: (lambda *arguments: None) if each.kernel == broken else run for each, run in EAGER.items()}
        monkeypatch.setattr(paths, "load", lambda variants, target, launches=launches: launches)
        file.write_text("{}")
        worker.run_checks(rig, file)
        verdicts = [store_for(rig.hardware).get(trial_key(each)) is True for each in ("fp32", "mixed")]
        assert verdicts == [True, not broken]


def test_no_check_finds_a_fault(device, tmp_path):
    (file := tmp_path / "results.json").write_text("{}")
    with torch.inference_mode():
        worker.run_checks(Rig(device, "small"), file)
    assert not [name for name, each in json.loads(file.read_bytes()).items() if each["status"] in worker.FAULTS]
