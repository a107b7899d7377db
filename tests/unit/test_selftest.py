import json
import textwrap

import pytest
import torch
from places import ROOT
from plain_vaes import CPU, EAGER, hardware

from rocm_ninodes.device import trials
from rocm_ninodes.kernels import trial
from rocm_ninodes.kernels.backends import INTERPRETED
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.selftest import session, worker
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


def test_it_survives_a_fault_and_exits_1_on_a_wrong_result(cli, tmp_path, monkeypatch):
    sabotage = """
        import os, sys, time
        sys.path.insert(0, {root!r})
        from rocm_ninodes.selftest import paths, timings
        from rocm_ninodes.vae.conv import winograd

        winograd._POINTS = (1.0, -1.0, 0.0, 40.0, -40.0, 0.01, -0.01)
        paths._reader = lambda rig: os.abort()
        paths._vae_attention = lambda rig: 1 / (os.environ["TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"] == "1") and None
        paths._rewrite = lambda *arguments: 1 / 0
        timings._RUNS = 1
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(sabotage.format(root=str(ROOT))))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path)), monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path))
    status, output = cli("selftest", "--device", "cpu", "--json", tmp_path / "report.json")
    assert status == 1
    for line in ("WRONG: convolution winograd:", "CRASHED: reader:"):
        assert line in output
    assert "UNAVAILABLE: attention contiguous heads: ZeroDivisionError" in output
    checks = json.loads((tmp_path / "report.json").read_bytes())["checks"]
    assert checks["decode fp32"]["status"] == checks["attention of a VAE"]["status"] == "passed"


def test_a_device_that_does_not_exist_is_named(cli):
    status, output = cli("selftest", "--device", "abacus")
    assert (status, "cannot be used" in output and "abacus" in output) == (2, True)


def test_a_wrong_kernel_is_told_to_the_nodes_and_the_owner_and_a_mended_one_too(report, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("TRITON_INTERPRET", "1")
    rig, names = Rig(torch.device("cuda"), "small"), [name for name in VARIANTS if "moments" in name]
    rig.hardware = hardware("gfx1151", "cuda")
    monkeypatch.setattr(trials, "synchronize", lambda device: None)
    monkeypatch.setattr(trial, "check", lambda variant, run, device, check=trial.check: check(variant, run, CPU))
    for broken in (names[0], None):
        loads = {each: print if each.name == broken else run for each, run in EAGER.items()}
        monkeypatch.setattr(INTERPRETED, "load", lambda each, *where, loads=loads: loads[each])
        judge, verdicts = worker.Judge(rig), {}
        for name in (*(f"kernel {each}" for each in names), worker.KERNELS):
            verdicts[name] = judge(name, verdicts)
        usable = [store_for(rig.hardware).get(trial.trial_key(VARIANTS[name], INTERPRETED)) is True for name in names]
        assert usable == [not broken, True, True]
        said = " ".join(conclusion({**report, "checks": report["checks"] | verdicts})["verdict"])
        assert (f"are off, so this GPU is slower than it could be: {broken}" in said) == bool(broken)


def test_with_the_kernels_turned_off_it_does_not_say_that_all_passed(report, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off"), monkeypatch.setattr(trials, "synchronize", lambda device: None)
    rig = Rig(torch.device("cuda"), "small")
    rig.hardware = hardware("gfx1151", "cuda")
    checks = report["checks"] | {worker.KERNELS: worker.Judge(rig)(worker.KERNELS, {})}
    said = " ".join(conclusion({**report, "checks": checks})["verdict"])
    assert ("All" in said, "ROCM_NINODES_KERNELS is off" in said) == (False, True)
