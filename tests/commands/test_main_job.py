"""The main job on real input: the trained VAE and a photograph, through our loader and nodes in a real server."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from places import COMFYUI, MODELS, ROOT, SIMULATION, lacks
from safetensors.torch import load_file
from trained_vae import fetched

from rocm_ninodes.accuracy import EXACT, error_of
from rocm_ninodes.bench.case import Case, CaseVariant
from rocm_ninodes.bench.results import faults
from rocm_ninodes.bench.runner import run_case
from rocm_ninodes.bench.workflows import video_workflow, with_ours
from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.commands.server import Host, serve
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert
from tools import photo, trained

EDGE = 64
ON_THE_GPU = [
    "--fp32-vae",
    "--fp16-unet",
    "--disable-async-offload",
    "--disable-pinned-memory",
    "--disable-dynamic-vram",
]


@pytest.fixture(autouse=True)
def _trained():
    fetched()


@pytest.mark.skipif(lacks("torch's CUDA build", bool(torch.version.cuda)), reason="the simulation needs it")
def test_with_the_switch_on_after_a_stock_run_it_takes_the_shipped_kernels_and_its_captures_replay(cli, tmp_path):
    settings = {**SIMULATION, "SIMULATED_HIP": "1", "ROCM_NINODES_KERNELS": "force", "ROCM_NINODES_DEBUG": "1"}
    host = Host(COMFYUI, flags=ON_THE_GPU, environment={**settings, "ROCM_NINODES_CAPTURE_DIR": str(tmp_path)})
    stock = convert(photo.workflows(EDGE)["Stock, whole"], to_stock=True).workflow
    stock |= {"pixels": stock["decode"], "decode": node("ImageFromBatch", image=["pixels", 0], batch_index=0, length=1)}
    clip = video_workflow("seeded_wan.safetensors", "", 16, 5, 2)
    clip["decode"] = node("SaveLatent", samples=["sample", 0], filename_prefix="clip")
    del clip["load vae"]

    def results(server):
        (saved,) = server.run(clip)["outputs"]["decode"]["latents"]
        return photo.decode(server, stock).pixels, load_file(server.folder / "output" / saved["filename"])[
            "latent_tensor"
        ]

    with serve(host, [MODELS]) as server:
        shutil.copy(trained.PHOTO, server.folder / "input")
        expected = results(server)
        server.call("/rocm-ninodes/switch", {"on": True})
        picture, latent = (error_of(*pair).largest for pair in zip(results(server), expected, strict=True))
        print(f"From stock's, the photograph differs by {picture:.2g} and the latent by {latent:.2g}.")
        assert (picture < EXACT, 0 < latent < 4e-3, "fused attention x" in server.log()) == (True, True, True)
    files = sorted(tmp_path.glob("*code.pkl"))
    for outcome in (load_capture(path)["outcome"] for path in files):
        assert (outcome["profile"], outcome["choices"]["fused-winograd"] > 15) == ("gfx1151", True)
    status, output = cli("replay", *files)
    assert (status, output.count("in full, also in plain torch")) == (0, 2), output


def test_the_demo_ends_with_one_picture(tmp_path):
    options = ["--comfyui", COMFYUI, "--python", sys.executable, "--out", tmp_path, "--size=tiny", "--flag=--cpu"]
    result = subprocess.run([sys.executable, "-m", "tools.demo", *options], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(words in result.stdout for words in ("4 of 4", "Stock, in tiles: ", "ROCm Ninodes: ", "Look at"))
    with Image.open(tmp_path / "photo.png") as sheet:
        top, bottom = (
            np.array(sheet)[rows].reshape(-1, 3, sheet.width // 3, 3) for rows in (slice(100, 400), slice(520, 820))
        )
    assert (top[:, :, 20:-20].std((0, 2, 3)) > 40).all()  # three pictures
    tiled, whole, ours = bottom[:, :, 20:-20].mean((0, 2, 3))
    assert tiled > 10 > 1 > ours >= whole == 0


def test_bench_judges_the_encode_of_a_black_picture_by_fp64():
    stock = {
        "vae": node("VAELoader", vae_name=trained.NAME),
        "black": node("EmptyImage", width=96, height=96, batch_size=1, color=0),
        "encode": node("VAEEncode", pixels=["black", 0], vae=["vae", 0]),
    }
    grey = {**with_ours(stock), "black": node("EmptyImage", width=96, height=96, batch_size=1, color=0x010101)}
    with serve(Host(COMFYUI, flags=["--cpu"]), [MODELS]) as server:
        right, wrong = (
            run_case(
                server, Case("", "", {"stock": CaseVariant(stock), "ours": CaseVariant(each)}, ["encode"]), 0, print
            )[0]
            for each in (with_ours(stock), grey)
        )
    ours = right["variants"]["ours"]["nodes"]["encode"]
    assert (faults(right), bool(ours.get("judged_in_fp64"))) == ([], ours["difference"] > EXACT)  # it goes by the CPU
    assert "largest difference" in faults(wrong)[0]
