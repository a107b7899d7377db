"""The main job in a real ComfyUI on the simulated gfx1151, with every launch run by Triton's interpreter."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from places import COMFYUI, MODELS, ROOT, SEEDED_MIXED, SIMULATION, lacks

from rocm_ninodes.accuracy import EXACT
from rocm_ninodes.bench.cases import Case, Variant, image_workflow, video_workflow, with_ours
from rocm_ninodes.bench.runner import run_once
from rocm_ninodes.host.server import Host, serve

pytestmark = pytest.mark.skipif(lacks("torch's CUDA build", bool(torch.version.cuda)), reason="the simulation needs it")


@pytest.fixture(scope="module")
def server():
    flags = [
        "--fp32-unet",
        "--fp32-vae",
        "--disable-async-offload",
        "--disable-pinned-memory",
        "--disable-dynamic-vram",
    ]
    with serve(Host(COMFYUI, flags=flags, environment={**SIMULATION, "ROCM_NINODES_KERNELS": "force"}), [MODELS]) as it:
        yield it


@pytest.mark.parametrize(
    "stock",
    [
        image_workflow("seeded_flux_narrow.safetensors", 16, 2),
        video_workflow("seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors", 16, 5, 2),
    ],
    ids=["image", "WAN"],
)
def test_load_sample_and_decode_match_stock_through_the_kernels(server, stock):
    def pixels(workflow):
        kept, _ = run_once(server, Case("", "", {}, ["decode"]), Variant(workflow), "keep")
        return np.load(kept["decode"].with_suffix(".npy"))

    expected, ours = pixels(stock), with_ours(stock)
    for precision, algorithm, bound in (
        ("auto", "fused-winograd", EXACT),
        ("mixed", "fused-paired", SEEDED_MIXED),
    ):
        decode, start = (
            {**ours["decode"], "inputs": {**ours["decode"]["inputs"], "precision": precision}},
            len(server.log()),
        )
        assert np.abs(pixels({**ours, "decode": decode}) - expected).max() < bound
        assert f"{algorithm} x" in server.log()[start:], server.log()[start:]
    assert "AMD arch: gfx1151" in server.log()
    assert "without its fused kernels" not in server.log()


def test_selftest_checks_every_gpu_path(tmp_path):
    command = [sys.executable, "-m", "rocm_ninodes", "selftest", "--size", "small", "--json", tmp_path / "report.json"]
    settings = {**os.environ, **SIMULATION, "SIMULATED_REFERENCES": "1", "ROCM_NINODES_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads((tmp_path / "report.json").read_bytes())["checks"]
    left = {name for name, each in checks.items() if each["status"] != "passed"}
    assert all(name.endswith(("+rocblas", "onednn", "grouped")) for name in left), left
    assert any(name.startswith("fused") for name in checks["decode mixed"]["algorithms"])
