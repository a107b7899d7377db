"""The main job in a real ComfyUI on the simulated gfx1151, through the shipped kernels, with no Triton or compiler."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from places import COMFYUI, MODELS, ROOT, SEEDED_MIXED, SIMULATION, lacks

from rocm_ninodes.accuracy import EXACT
from rocm_ninodes.bench.case import Case, Variant
from rocm_ninodes.bench.runner import run_once
from rocm_ninodes.bench.workflows import video_workflow, with_ours
from rocm_ninodes.host.server import Host, serve

pytestmark = pytest.mark.skipif(lacks("torch's CUDA build", bool(torch.version.cuda)), reason="the simulation needs it")


BARE = {**SIMULATION, "SIMULATED_HIP": "1", "PATH": ""}


def test_load_sample_and_decode_match_stock_through_the_shipped_kernels(tmp_path):
    flags = ["--fp16-unet", "--fp32-vae", "--disable-async-offload", "--disable-pinned-memory"]
    settings = {**BARE, "ROCM_NINODES_KERNELS": "force", "ROCM_NINODES_CACHE_DIR": str(tmp_path)}
    stock = video_workflow("seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors", 16, 5, 2)
    with serve(Host(COMFYUI, flags=[*flags, "--disable-dynamic-vram"], environment=settings), [MODELS]) as server:

        def result(workflow, key):
            kept, _ = run_once(server, Case("", "", {}, [key]), Variant(workflow), "keep")
            return np.load(kept[key].with_suffix(".npy"))

        expected = result(stock, "sample")
        assert np.abs(result(with_ours(stock), "sample") - expected).max() < 4e-3 * np.abs(expected).max()
        assert "fused attention x" in server.log(), server.log()
        expected, ours = result(stock, "decode"), with_ours(stock, ["load vae", "decode"])
        for precision, algorithm, bound in (("auto", "fused-winograd", EXACT), ("mixed", "fused-paired", SEEDED_MIXED)):
            decode = {**ours["decode"], "inputs": {**ours["decode"]["inputs"], "precision": precision}}
            start = len(server.log())
            assert np.abs(result({**ours, "decode": decode}, "decode") - expected).max() < bound
            assert f"{algorithm} x" in server.log()[start:], server.log()[start:]
        assert "AMD arch: gfx1151" in server.log()
        assert "without its fused kernels" not in server.log()


def test_a_cpu_runs_the_fused_attention_when_it_is_forced_and_bench_has_its_cases(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force"), monkeypatch.setenv("TRITON_INTERPRET", "1")
    options = ["--size=tiny", "--flag=--cpu", "--flag=--fp16-vae", "--comfyui", COMFYUI, "--models", MODELS]
    options.append("--flag=--use-pytorch-cross-attention")  # the default on gfx1151
    status, output = cli("bench", "h3-decode", "wan-step", "attention", *options, "--out", tmp_path)
    assert (status, output.count("The results agree")) == (0, 3), output
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert results["cases"]["h3-decode"]["variants"]["ours"]["nodes"]["decode"]["choices"] == [{"fused attention": 2}]
    assert sum(any(word in row["text"] for word in ("33,600", "WAN 14B", "H3")) for row in results["targets"]) == 4


def test_selftest_checks_every_gpu_path(tmp_path):
    command = [sys.executable, "-m", "rocm_ninodes", "selftest", "--size", "small", "--json", tmp_path / "report.json"]
    settings = {**os.environ, **BARE, "ROCM_NINODES_CACHE_DIR": str(tmp_path)}
    settings["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    result = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("Kernels: shipped." in result.stdout, "Triton" in result.stdout) == (True, False)
    checks = json.loads((tmp_path / "report.json").read_bytes())["checks"]
    left = {name for name, each in checks.items() if each["status"] != "passed"}
    assert all(name.endswith(("+rocblas", "onednn", "grouped", "library rocblas")) for name in left), left
    assert any(name.startswith("fused") for name in checks["decode mixed"]["algorithms"])
