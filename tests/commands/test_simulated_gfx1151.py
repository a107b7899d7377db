"""The main job in a real ComfyUI on the simulated gfx1151, through the shipped kernels, with no Triton or compiler."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from places import COMFYUI, MODELS, ROOT, SEEDED_MIXED, SIMULATION, lacks
from safetensors.torch import load_file, save_file
from switch_server import SWITCH, changed

from rocm_ninodes.accuracy import EXACT
from rocm_ninodes.bench.runner import run_once
from rocm_ninodes.bench.workflows import video_workflow, with_ours
from rocm_ninodes.commands.server import Host, serve
from rocm_ninodes.workflows.building import node

pytestmark = pytest.mark.skipif(lacks("torch's CUDA build", bool(torch.version.cuda)), reason="the simulation needs it")


BARE = {**SIMULATION, "SIMULATED_HIP": "1", "PATH": ""}


def write_lora(folder):
    """For the attention and the feed-forward layers of the seeded WAN."""
    weights, generator = {}, torch.Generator().manual_seed(0)
    for key, weight in load_file(MODELS / "diffusion_models" / "seeded_wan.safetensors").items():
        if key.startswith("blocks") and key.endswith(".weight") and weight.ndim == 2:
            name = f"diffusion_model.{key.removesuffix('.weight')}"
            weights[f"{name}.lora_up.weight"] = torch.randn(len(weight), 4, generator=generator) / 8
            weights[f"{name}.lora_down.weight"] = torch.randn(4, weight.shape[1], generator=generator) / 8
    (folder / "loras").mkdir(parents=True)
    save_file(weights, folder / "loras" / "drawn.safetensors")


def test_fp8_with_a_lora_under_dynamic_vram_matches_stock_through_the_shipped_kernels_and_replays(cli, tmp_path):
    flags = ["--fp32-vae", "--disable-async-offload", "--enable-dynamic-vram"]
    settings = {**BARE, "SIMULATED_DYNAMIC_VRAM": "1", "ROCM_NINODES_KERNELS": "force", "ROCM_NINODES_DEBUG": "1"}
    settings |= {f"ROCM_NINODES_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CAPTURE")}
    write_lora(tmp_path / "models")
    plain = video_workflow("seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors", 16, 5, 2)
    plain = changed(plain, "load", weight_dtype="fp8_e4m3fn")
    lora = node("LoraLoaderModelOnly", model=["load", 0], lora_name="drawn.safetensors", strength_model=1.0)
    stock = changed(plain, "sample", model=["lora", 0]) | {"lora": lora}
    with serve(Host(COMFYUI, flags=flags, environment=settings), [MODELS, tmp_path / "models"]) as server:

        def result(workflow, key):
            return run_once(server, workflow, [key], "keep")[0][key].result().numpy()

        without_lora, expected = result(plain, "sample"), result(stock, "sample")
        server.call(SWITCH, {"on": True})
        apart = np.abs(result(stock, "sample") - expected).max() / np.abs(expected).max()
        print(f"The latent differs from stock's by {apart:.2g} of its largest value.")
        assert apart < 4e-3 < np.abs(without_lora - expected).max() / np.abs(expected).max()
        said = [words in server.log() for words in ("fused attention x", "fused linear x", "of weights kept")]
        assert said == [True, True, False], server.log()
        server.call(SWITCH, {"on": False})
        expected, ours = result(stock, "decode"), with_ours(stock, ["load vae", "decode"])
        for precision, algorithm, bound in (("auto", "fused-winograd", EXACT), ("mixed", "fused-paired", SEEDED_MIXED)):
            start = len(server.log())
            apart = np.abs(result(changed(ours, "decode", precision=precision), "decode") - expected).max()
            print(f"On {precision} the clip differs from stock's by {apart:.2g}.")
            assert apart < bound
            assert f"{algorithm} x" in server.log()[start:], server.log()[start:]
        assert all(words in server.log() for words in ("AMD arch: gfx1151", "DynamicVRAM support detected"))
        assert "without its fused kernels" not in server.log()
    status, output = cli("replay", *sorted((tmp_path / "CAPTURE").glob("*.pkl")))
    print(output)
    assert (status, output.count("in full, also in plain torch")) == (0, 2), output


def test_a_cpu_runs_the_fused_attention_when_it_is_forced_and_bench_has_its_cases(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force"), monkeypatch.setenv("TRITON_INTERPRET", "1")
    options = ["--size=tiny", "--flag=--cpu", "--flag=--fp16-vae", "--comfyui", COMFYUI, "--models", MODELS]
    options.append("--flag=--use-pytorch-cross-attention")  # the default on gfx1151
    status, output = cli("bench", "h3-decode", "wan-step", "attention", *options, "--out", tmp_path)
    assert (status, output.count("same result")) == (0, 3), output
    results = json.loads((tmp_path / "results.json").read_bytes())
    (choices,) = results["cases"]["h3-decode"]["variants"]["ours"]["nodes"]["decode"]["choices"]
    assert (choices["fused attention"], choices["fused linear"] > 0) == (2, True)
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
