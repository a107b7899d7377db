"""What an owner's machine does to a first run: children that crash or hang, libraries, containers and Windows."""

import os
import signal
import subprocess
import sys
import textwrap
import types

import pytest
import torch
from places import ROOT
from plain_vaes import CPU, GB, hardware

from rocm_ninodes import hardware as detection
from rocm_ninodes.device import blas, container, halves
from rocm_ninodes.device import subprocess as children
from rocm_ninodes.doctor import findings
from rocm_ninodes.kernels import toolchain
from rocm_ninodes.store import store_for

STRIX, GPU = hardware("gfx1151", "cuda"), torch.device("cuda", 0)
JOBS = """
import atexit, os, signal, sys, time, types
sys.path.insert(0, {root!r})
sys.modules["torch"] = types.ModuleType("torch")  # it is slow to import, and no job here needs it
from rocm_ninodes.device.subprocess import work_through
def judge(job, earlier):
    exec(job)
    return {{"status": "passed", "earlier": len(earlier)}}
sys.modules["rocm_ninodes.jobs"] = types.SimpleNamespace(main=lambda: work_through(judge, lambda: True))
"""


@pytest.fixture
def run_jobs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(JOBS.format(root=str(ROOT)))
    monkeypatch.setattr(children, "EXIT_SECONDS", 0.5)
    return lambda *jobs, module="jobs": children.run_each(module, jobs, settings={"PYTHONPATH": str(tmp_path)})


def test_a_crash_a_hang_or_an_error_ends_only_its_own_job(run_jobs, monkeypatch):
    monkeypatch.setattr(children, "JOB_SECONDS", 8)
    verdicts = list(run_jobs("1", "os.abort()", "2", "time.sleep(99)", "1 / 0", "3").values())
    assert [each["status"] for each in verdicts] == ["passed", "crashed", "passed", "crashed", "failed", "passed"]
    assert ("within 8 s" in verdicts[3]["reason"], verdicts[5]["earlier"]) == (True, 5)


def test_a_child_that_hangs_as_it_exits_has_still_done_its_work(run_jobs):
    assert [each["status"] for each in run_jobs("atexit.register(time.sleep, 999)").values()] == ["passed"]


def test_a_child_that_cannot_start_fails_every_job_at_once(run_jobs):
    assert ["No module" in each["reason"] for each in run_jobs("1", "2", module="absent").values()] == [True, True]


@pytest.mark.skipif(os.name == "nt", reason="it sends signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_child_that_is_stopped_from_outside_gives_no_verdict(run_jobs, number):
    with pytest.raises(InterruptedError):
        run_jobs(f"signal.signal({int(number)}, signal.SIG_DFL); os.kill(os.getpid(), {int(number)}); time.sleep(9)")


def test_the_wait_for_a_child_that_cannot_die_has_an_end():
    waits = []

    def wait(timeout=None):
        waits.append(timeout)
        raise subprocess.TimeoutExpired("child", timeout)

    children.end(types.SimpleNamespace(kill=lambda: None, wait=wait))
    assert waits == [children.EXIT_SECONDS]


def test_a_child_imports_torch_before_triton_and_waits_for_its_device():
    code = """
        import sys
        class Watch:
            def find_spec(self, name, *others):
                assert name != "triton" or "torch" in sys.modules
        sys.meta_path.insert(0, Watch())
        import rocm_ninodes.kernels.compiler, rocm_ninodes.device.trials as trials
        trials.synchronize = print
        with trials.on_trial("cpu"):
            pass
    """
    pytest.importorskip("triton")
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT, text=True) == "cpu\n"


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    """A ROCm torch on rocBLAS. Returns the trials that were started, and every library that it was set to."""
    seen = types.SimpleNamespace(trials=[], settings=[], verdict={"status": "passed"}, obeys=True)

    def prefer(library=None):
        if library and seen.obeys:
            seen.settings.append(library)
        return (seen.settings or ["cublas"])[-1]

    def trial(module, jobs, *others, **options):
        seen.trials += jobs
        return dict.fromkeys(jobs, seen.verdict)

    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", prefer)
    monkeypatch.setattr(blas, "run_each", trial), monkeypatch.setattr(blas, "describe", lambda device: STRIX)
    blas._is_ignored.cache_clear()
    yield seen
    blas._is_ignored.cache_clear()


@pytest.mark.parametrize("status", ["passed", "crashed"])
def test_the_other_library_is_tried_in_a_child_once(rocm, status):
    rocm.verdict = {"status": status, "reason": "ring timeout"}
    for _ in range(2):
        blas._tried.clear()  # as at a new start
        assert blas.no_switch("hipblaslt", GPU, None) == (
            None if status == "passed" else "its trial failed: ring timeout"
        )
    assert rocm.trials == ["hipblaslt"]


@pytest.mark.parametrize("name", ["TORCH_BLAS_PREFER_HIPBLASLT", "TORCH_BLAS_PREFER_CUBLASLT"])
def test_the_owners_choice_of_library_stands(rocm, monkeypatch, name):
    monkeypatch.setenv(name, "0")
    assert name in blas.no_switch("hipblaslt", GPU, None)
    assert rocm.trials == rocm.settings == []


def test_a_library_does_not_race_against_itself(rocm):
    rocm.obeys = False
    assert "ignores the choice" in blas.no_switch("hipblaslt", GPU, None)
    assert "already" in blas.no_switch("rocblas", GPU, None)


def test_products_with_fp32_sums_are_probed(device, monkeypatch):
    assert halves.can_multiply.__wrapped__(device) == (device.type == "cuda")
    monkeypatch.setattr(torch, "bmm", lambda left, right: None)  # as before torch had the argument
    assert not halves.can_multiply.__wrapped__(device)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 4 * GB, "memory.current": 3 * GB, "memory.stat": f"anon 5\ninactive_file {GB}"}),
        (
            "0::/a/b",
            {"a/b/memory.max": "max", "a/memory.max": 4 * GB, "a/memory.current": 2 * GB, "a/memory.stat": "anon 5"},
        ),
        (
            "3:cpu:/x\n2:memory:/docker/unseen",
            {"memory/memory.limit_in_bytes": 4 * GB, "memory/memory.usage_in_bytes": 2 * GB, "memory/memory.stat": ""},
        ),
    ],
    ids=["a container", "a service", "cgroups 1"],
)
def test_a_containers_memory_limit_counts(monkeypatch, tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".lstrip())
    (
        monkeypatch.setattr(container, "GROUPS", tmp_path),
        monkeypatch.setattr(container, "MEMBERSHIP", tmp_path / "membership"),
    )
    monkeypatch.setattr(
        detection.psutil, "virtual_memory", lambda: types.SimpleNamespace(total=99 * GB, available=90 * GB)
    )
    found = detection.describe(CPU)
    assert (found.host_total, found.available) == (4 * GB, 2 * GB)


@pytest.mark.parametrize(("found", "words"), [((None, [], []), "Visual Studio Build Tools"), (("cl", [1], [1]), None)])
def test_windows_with_rocm_is_told_to_install_msvc(monkeypatch, found, words):
    search = types.SimpleNamespace(find_msvc_winsdk=lambda: found)
    monkeypatch.setitem(sys.modules, "triton.windows_utils", search), monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(toolchain, "sys", types.SimpleNamespace(platform="win32", version_info=sys.version_info))
    monkeypatch.setattr(toolchain, "_has_msvc", toolchain._has_msvc.__wrapped__)
    monkeypatch.setattr(toolchain, "compiler_version", lambda: "3.6.0")
    assert words in toolchain.missing_tool() if words else toolchain.missing_tool() is None
    monkeypatch.setattr(toolchain, "compiler_version", lambda: "3.2.0")
    assert "pip install triton-windows" in toolchain.missing_tool()


def test_the_doctor_shows_the_races_that_comfyui_has_run_on_amd(monkeypatch, tmp_path):
    (
        monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)),
        monkeypatch.setattr(findings, "describe", lambda _: STRIX),
    )
    with torch.backends.cudnn.flags(enabled=False):
        store_for(STRIX).put("conv", {"direct": [0, 3], "fused-winograd": [0, 1]})
    assert findings.examine()["kernels"]["geometric_mean"] == pytest.approx(3)
    assert torch.backends.cudnn.enabled


def test_the_registry_finds_what_it_needs():
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert '"Environment :: GPU :: AMD ROCm"' in project
    assert '"Environment :: GPU"' not in project  # with that beside it, the Registry drops both
