import dataclasses
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from places import ROOT, lacks
from plain_vaes import CPU, EAGER, PlainKL, hardware, noise, run_engine

from rocm_ninodes.device.trials import WrongError
from rocm_ninodes.doctor import findings
from rocm_ninodes.doctor.findings import examine, kernel_gains
from rocm_ninodes.errors import NinodesError
from rocm_ninodes.kernels import backends, cache, launch, shipped, toolchain, trial
from rocm_ninodes.kernels.build import build_all
from rocm_ninodes.kernels.launch import Kernels, kernel_status, kernels_for
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.ledger.tracer import Tracer
from rocm_ninodes.store import Store, kernel_dir, store_for

needs_triton = pytest.mark.skipif(lacks("Triton", importlib.util.find_spec("triton")), reason="Triton is optional")
STRIX, ALL = hardware("gfx1151", "cuda"), list(VARIANTS.values())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("built")
    (out / "old.hsaco").write_bytes(b"")  # of an earlier build
    earlier = {"kernels": [{"file": "old.hsaco", "sha256": hashlib.sha256().hexdigest()}]}
    (out / "manifest.json").write_text(json.dumps(earlier))
    build_all("gfx1151", out, warm=True)
    return out


@pytest.fixture(autouse=True)
def _nothing_ready(monkeypatch):
    monkeypatch.setattr(launch, "_devices", {})


@needs_triton
@pytest.mark.parametrize("check", ["references", "large_offsets"])
def test_in_the_interpreter(check):
    command = [sys.executable, str(ROOT / "tests" / "support" / "interpreted.py"), check]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_a_gpu_kernels_match_and_replay_from_a_graph(dtype):
    from rocm_ninodes.hardware import describe

    device = torch.device("cuda", 0)
    for variant, run in kernels_for(describe(device), device, dtype).launches.items():

        def from_graph(*arguments, run=run):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                run(*arguments)
            graph.replay()

        trial.check(variant, from_graph, device)


@needs_triton
def test_every_variant_compiles_cleanly_for_gfx1151(built):
    kernels = json.loads((built / "manifest.json").read_text())["kernels"]
    assert [each["name"] for each in kernels] == list(VARIANTS)
    for each in kernels:
        code = (built / each["file"]).read_bytes()
        assert code.startswith(b"\x7fELF")
        assert b"gfx1151" in code
        assert each["vgpr_count"] > each["vgpr_spill_count"] == each["uses_dynamic_stack"] == 0
        assert bool(each["wmma"]) == each["name"].startswith(("staged_conv", "matmul", "attention", "linear", "fp8"))
        if each["name"].startswith("attention"):
            most = (950 if "fp16" in each["name"] else 1050) if each["constants"]["HEAD"] == 128 else 1600
        elif "linear" in each["name"]:  # a thin tile waits for memory, and tests/unit/test_linear.py holds the others
            most = 5000 if each["constants"]["ROWS"] == 16 else 400
        else:
            most = 700 if "x64x128" in each["name"] else 1200
        fits_three = each["name"].startswith("linear") or "x128x64x0" in each["name"]
        assert not fits_three or each["vgpr_count"] <= 240
        assert not each["wmma"] or each["instructions_per_100_wmma"] <= most


@needs_triton
@pytest.mark.parametrize(
    "names", [["attention-bf16-128x128x64", "fp8_linear-bf16", "attention-fp16-64x256x64x1", "pack_keys-fp16-128"]]
)
def test_compiled_code_is_right_on_the_emulator(names):
    result = subprocess.run([sys.executable, "-m", "tools.emulate", *names], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(": right, ")) == (0, len(names)), result.stderr


@needs_triton
def test_the_shipped_files_are_a_fresh_build_to_the_byte(built):
    if lacks("the pinned Triton", shipped.compiler().endswith(f" {cache.compiler_version()}")):
        pytest.skip("another Triton gives other code")
    ours, fresh = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in (shipped.FOLDER, built))
    stale = sorted(name for name in ours.keys() | fresh.keys() if ours.get(name) != fresh.get(name))
    assert not stale, "run `python -m rocm_ninodes kernels build --target gfx1151 --out rocm_ninodes/kernels/gfx1151`"
    assert sum(map(len, ours.values())) <= 2_000_000


@needs_triton
def test_a_warm_cache_compiles_nothing_and_a_damaged_entry_is_rebuilt(built, tmp_path, monkeypatch):
    shutil.copytree(kernel_dir(), tmp_path, dirs_exist_ok=True)
    asked, run_each = [], cache.run_each
    monkeypatch.setattr(cache, "run_each", lambda *arguments: asked.extend(arguments[1]) or run_each(*arguments))
    assert (cache.compile_missing(ALL, "gfx1151", tmp_path), asked) == ({}, [])
    binary = cache.read(ALL[0], "gfx1151", tmp_path).binary
    code = binary.read_bytes()
    binary.write_bytes(code[:-1])
    assert cache.read(ALL[0], "gfx1151", tmp_path) is None
    cache.compile_missing(ALL, "gfx1151", tmp_path), cache.compile_missing(ALL[:1], "gfx1100", tmp_path)
    assert (binary.read_bytes(), asked) == (code, [ALL[0].name] * 2)
    assert b"gfx1100" in cache.read(ALL[0], "gfx1100", tmp_path).binary.read_bytes()


@needs_triton
def test_the_cached_files_are_what_tritons_launcher_opens(built, monkeypatch):
    from triton.compiler import CompiledKernel

    opened = []
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda self: opened.append((self.name, self.kernel)))
    for each in ALL:  # that is the one step which needs the device
        backends.COMPILED.load(each, "gfx1151", CPU)
        assert opened[-1] == (each.operation.name, cache.read(each, "gfx1151", kernel_dir()).binary.read_bytes())


@pytest.mark.parametrize("fault", [{"vgpr_spill_count": 1}, {"uses_dynamic_stack": 1}, {"shared_bytes": 65537}])
def test_a_wasteful_code_object_is_rejected(fault):
    clean = cache.Compiled(None, None, {"shared_bytes": 65536, "vgpr_spill_count": 0}, 0)
    assert clean.fault is None
    assert dataclasses.replace(clean, resources={**clean.resources, **fault}).fault


@needs_triton
@pytest.mark.parametrize("failure", ["import os; os.abort()", "raise ImportError('no compiler')"])
def test_a_crashing_compiler_means_the_eager_path_and_one_line(failure, tmp_path, monkeypatch, caplog):
    (tmp_path / "triton.py").write_text(failure)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path)), monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert [kernels_for(STRIX, CPU, torch.float32) for _ in range(2)] == [None, None]
    assert len(caplog.records) == 1
    assert "does not compile (its process ended" in caplog.text


def test_no_triton_means_the_eager_path_and_one_line(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(toolchain, "compiler_version", cache.compiler_version.__wrapped__)
    assert kernels_for(STRIX, CPU, torch.float32) is None
    assert "Triton is not installed" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (toolchain, "compiler_version", lambda: "3.3.1", "need 3.4 or later"),
        (toolchain.shutil, "which", lambda name: None, "install gcc or clang"),
        (toolchain.sysconfig, "get_path", lambda name: "nowhere", "python3-dev"),
    ],
)
@needs_triton
@pytest.mark.skipif(os.name == "nt", reason="Triton brings a compiler there")
def test_the_doctor_and_the_log_say_what_triton_lacks(monkeypatch, caplog, owner, name, value, words):
    monkeypatch.setattr(owner, name, value), monkeypatch.setattr(findings, "describe", lambda device: STRIX)
    assert kernels_for(STRIX, CPU, torch.float32) is None
    assert words in caplog.text
    advice = " ".join(each["text"] for each in examine()["advice"])
    assert words in advice
    assert "Fused VAE kernels take part" not in advice


@pytest.mark.parametrize(("version", "slow"), [("6.4.1", True), ("7.2.26015-abc", True), ("7.12.0", False)])
def test_the_doctor_warns_of_builds_whose_fp32_products_are_slow(monkeypatch, version, slow):
    monkeypatch.setattr(torch.version, "hip", version), monkeypatch.setattr(findings, "describe", lambda device: STRIX)
    assert sum("fp32 products" in each["text"] for each in examine()["advice"]) == slow


@pytest.fixture
def children(monkeypatch, tmp_path):
    """Stands in for the child processes. Returns the jobs that they were given, and a place for their verdicts."""
    jobs, verdicts = [], {}

    def run_each(module, names, *others):
        jobs.extend(names)
        if isinstance(verdicts.get("all"), Exception):
            raise verdicts.pop("all")
        return {name: verdicts.get(name, {"status": "passed"}) for name in names}

    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(trial, "run_each", run_each)
    monkeypatch.setattr(backends.INTERPRETED, "load", lambda each, *where: EAGER[each])
    return jobs, verdicts


@needs_triton
def test_a_kernel_that_crashes_its_trial_is_tried_once_and_leaves_the_others_on(children, caplog):
    (jobs, verdicts), bad = children, "moments-fp32-32x64"
    verdicts[bad] = {"status": "crashed", "reason": "it hung"}
    for _ in range(2):
        launch._devices.clear()  # as at a new start
        kernels = kernels_for(STRIX, CPU, torch.float32)
        assert {each.name for each in kernels.launches} == set(jobs) - {bad}
    assert sorted(jobs) == sorted(each.name for each in ALL if each.dtype == "fp32")
    assert f"{bad} failed its trial (it hung; `python -m rocm_ninodes selftest` tries" in caplog.text
    assert bad in kernel_status(STRIX, CPU).off


@needs_triton
def test_ctrl_c_during_the_first_trial_is_not_held_against_the_kernels(children):
    children[1]["all"] = InterruptedError("it was stopped")
    assert (kernels_for(STRIX, CPU, torch.float32), store_for(STRIX).items()) == (None, [])
    assert kernels_for(STRIX, CPU, torch.float32).launches


@needs_triton
def test_nor_is_a_device_that_is_full_at_the_time(children, caplog):
    (jobs, verdicts), name = children, "moments-fp32-32x64"
    verdicts[name] = {"status": "failed", "reason": "OutOfMemoryError: HIP out of memory", "out_of_memory": True}
    assert kernels_for(STRIX, CPU, torch.float32) is None
    assert "again in the next run, because the device had no memory" in caplog.text
    jobs.clear(), verdicts.clear()
    assert (kernels_for(STRIX, CPU, torch.float32).off, jobs) == ({}, [name])


@pytest.mark.parametrize("error", [subprocess.CalledProcessError(1, "gcc"), type("TritonError", (Exception,), {})()])
@pytest.mark.parametrize("raced", [False, True], ids=["after the race", "in the race"])
def test_a_launch_that_fails_means_one_warning_and_the_right_result_from_the_others(error, raced, tmp_path, caplog):
    def fail(*arguments):
        raise error

    kernels = Kernels({each: fail if "output" in each.name else run for each, run in EAGER.items()}, "", not raced)
    plain, latent = PlainKL(), noise(1, 1, 24, 24, 4)
    expected = plain.decode(latent)
    for _ in range(2):
        outcome = run_engine("KL decode", plain.weights, latent, store=Store(tmp_path / "a"), kernels=kernels)
        assert (outcome.output - expected).abs().max() < 1e-4
    assert {each.operation.name for each in kernels.off} == {"winograd_output"}
    assert raced or "fused-split" in outcome.products
    (record,) = caplog.records
    assert f"failed to launch ({type(error).__name__}" in record.getMessage()


def test_the_switch_turns_kernels_off(monkeypatch, caplog):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off")
    assert kernels_for(STRIX, CPU, torch.float32) is None
    assert not caplog.records
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "yes")
    with pytest.raises(NinodesError, match="auto, off, force"):
        kernels_for(STRIX, CPU, torch.float32)


def test_bad_build_options_are_explained(cli, tmp_path):
    for options, words in ((["--target", "../x", "--out", tmp_path], "AMD architecture"), ([], "--out DIR")):
        status, output = cli("kernels", "build", *options)
        assert (status, words in output, list(tmp_path.iterdir())) == (2, True, [])


def test_the_cost_model_avoids_idle_lanes():
    ranked = Kernels(EAGER).ranked
    assert [ranked("winograd_input", "fp32", channels)[0].setting.blocks for channels in (32, 512)] == [(32,), (128,)]
    assert [ranked("staged_conv", "bf16", n)[0].constants["OUTPUTS"] for n in (96, 192, 384)] == [32, 32, 128]


def test_the_trial_rejects_a_wrong_kernel():
    def a_little_off(grid, *arguments):
        before = [each.clone() for each in arguments if isinstance(each, torch.Tensor)]
        variant.reference(*arguments)
        for each, old in zip((each for each in arguments if isinstance(each, torch.Tensor)), before, strict=True):
            each.mul_(1 if each.equal(old) else 1.05)

    for variant in ALL:
        for wrong in (lambda *arguments: None, a_little_off):
            with pytest.raises(WrongError, match=variant.name):
                trial.check(variant, wrong, CPU)


def test_a_kernel_runs_only_after_it_matched_and_won(tmp_path):
    plain, latent = PlainKL(), noise(1, 1, 24, 24, 4)
    plain.decode(latent)

    def used(launches, store):
        launches = {each: run for each, run in launches.items() if each.name.startswith("winograd")}
        outcome = run_engine("KL decode", plain.weights, latent, store=store, kernels=Kernels(launches, "x"))
        return any(name.startswith("fused") for name in outcome.algorithms)

    def wrong(grid, *arguments):
        arguments[3].fill_(1)

    assert not used(
        {each: wrong if "output" in each.name else run for each, run in EAGER.items()}, Store(tmp_path / "a")
    )
    assert kernel_gains(Store(tmp_path / "a").items()) is None
    store = Store(tmp_path / "b")
    used(EAGER, store)
    for seconds, wins in ((4, False), (0.25, True)):
        for key, times in store.items():
            store.put(key, {name: [0, seconds if "fused" in name else 1] for name in times if name != "noise"})
        assert bool(used(EAGER, store)) == wins
        assert kernel_gains(store.items())["geometric_mean"] == pytest.approx(1 / seconds)


def test_the_tracer_counts_arithmetic_and_bytes():
    a, b = noise(8, 16), noise(16, 4)
    with torch.inference_mode(), Tracer() as tracer:
        torch.empty(8, 4).copy_(torch.nn.functional.linear(a, b.T))
        tracer.as_one("kernel", 7, a.exp)
    counted = [(each.name, each.flops, each.bytes) for each in tracer.operations]
    assert counted == [("mm", 1024, 4 * (128 + 64 + 32)), ("copy_", 0, 256), ("kernel", 0, 7)]
