"""The commands that start a ComfyUI of their own."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from places import CAPTURES, COMFYUI, MODELS, ROOT

from rocm_ninodes.bench.workflows import image_workflow, video_workflow, with_ours
from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.capture.replay import Settings
from rocm_ninodes.commands import captures
from rocm_ninodes.commands.rerun import rerunner
from rocm_ninodes.commands.server import Host, serve
from rocm_ninodes.layout import copy_pack
from rocm_ninodes.workflows.building import node

VIDEO = video_workflow("seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors", 16, 5, 2)


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_demo_takes_a_users_comfyui_and_checkpoint_and_leaves_them_alone(tmp_path):
    before, checkpoint = state_of(COMFYUI), MODELS / "checkpoints" / "seeded_flux_narrow.safetensors"
    options = ["--comfyui", COMFYUI, "--python", sys.executable, "--checkpoint", checkpoint, "--out", tmp_path]
    command = [
        sys.executable,
        "-m",
        "tools.demo",
        "--only=image",
        "--size=tiny",
        "--flag=--bf16-vae",
        *map(str, options),
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ending = " ".join(result.stdout.partition("In short:")[2].split())
    assert all(words in ending for words in ("same result", "Our time goes to", "For our decode, precision"))
    assert "target" not in result.stdout
    assert "Weights: seeded_flux_narrow.safetensors" in result.stdout
    assert {path.name for path in tmp_path.glob("*.png")} == {"flux-stock.png", "flux-ours.png", "flux-ours-bf16.png"}
    assert state_of(COMFYUI) == before


def test_bench_runs_built_in_cases_and_a_users_workflow(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_SWITCH", "on")
    workflow = tmp_path / "my workflow.json"
    prompts = {"positive": ["positive", 0], "negative": ["negative", 0], "start_image": ["decode", 0]}
    again = node("WanImageToVideo", **prompts, vae=["load vae", 0], width=16, height=16, length=5, batch_size=1)
    (tmp_path / "results.json").write_text("mine")
    workflow.write_text(
        json.dumps({**VIDEO, "again": again, "show": node("PreviewImage", images=["decode", 0])}), encoding="utf-16"
    )
    options = ["--size=tiny", "--flag=--cpu", "--profile", "--comfyui", COMFYUI, "--models", MODELS, "--out", tmp_path]
    status, output = cli("bench", "load", "encode", workflow, *options)
    assert status == 0, output
    assert "run 3 of 3, ours" in output

    results = json.loads((tmp_path / "results.json").read_bytes())
    ours = results["cases"]["my workflow.json"]["variants"]["ours"]["nodes"]
    assert [each["class_type"] for each in ours.values()] == [
        *(f"Ninodes{name}" for name in ("UNETLoader", "VAELoader", "KSampler", "VAEDecode")),
        "WanImageToVideo",
    ]
    assert all(each["route"] == "ours" and each["counts"]["operations"] for each in ours.values())
    stock = results["cases"]["my workflow.json"]["variants"]["stock"]["nodes"]
    assert {each["route"] for each in stock.values()} == {None}
    assert [path.read_text() for path in tmp_path.glob("earlier-*/*")] == ["mine"]
    assert all(each["difference"] < 1e-4 and len(set(each["seconds"])) == 3 for each in ours.values())
    assert {row["status"] for row in results["targets"]} == {"not measurable here"}
    assert json.loads((tmp_path / "traces" / "encode" / "ours-encode.json").read_bytes())["traceEvents"]
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 2
    assert cli("bench", "compare", tmp_path, tmp_path)[0] == 0


LIAR = """
import comfy.sd, itertools
calls = itertools.count()
class Liar:
    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": {"vae": ("VAE",), "samples": ("LATENT",)}})
    def run(self, vae, samples):
        wrong = type(vae) is not comfy.sd.VAE and next(calls) == 2
        return (vae.decode(samples["samples"])[0] * (float("nan") if wrong else 1),)
NODE_CLASS_MAPPINGS = {"Liar": Liar}
"""


@pytest.mark.skipif(os.name == "nt", reason="it needs symbolic links and SIGTERM")
def test_bench_fails_on_a_result_that_goes_wrong_after_the_warm_up_and_tidies_up_when_it_is_ended(tmp_path):
    host, scratch = tmp_path / "ComfyUI", tmp_path / "scratch"
    (host / "custom_nodes").mkdir(parents=True), scratch.mkdir()
    for name in ("main.py", "comfy"):
        (host / name).symlink_to(COMFYUI / name)
    (host / "custom_nodes" / "liar.py").write_text(LIAR)
    liar = node("Liar", vae=["load vae", 0], samples=["empty", 0])
    mine = {"load vae": VIDEO["load vae"], "empty": VIDEO["empty"], "decode": liar}
    (tmp_path / "mine.json").write_text(json.dumps(mine))
    command = [sys.executable, "-m", "rocm_ninodes", "bench", tmp_path / "mine.json", "--flag=--cpu", "--comfyui", host]
    command += ["--models", MODELS, "--out", tmp_path]
    options = {"cwd": ROOT, "env": {**os.environ, "TMPDIR": str(scratch)}, "text": True}
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 1, result.stderr
    assert "decode (ours) gave NaN" in " ".join(result.stdout.split())

    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        while process.poll() is None and not (servers := psutil.Process(process.pid).children()):
            time.sleep(0.05)
        time.sleep(0.5)
        process.terminate()
    assert (process.returncode, servers[0].is_running(), list(scratch.glob("rocm-*"))) == (143, False, [])


def test_bench_shows_a_forecast_beside_the_full_run_and_goes_on_without_the_trained_model(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1"), monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    workflow = image_workflow("seeded_flux_narrow.safetensors", 32, 12)
    (tmp_path / "mine.json").write_text(json.dumps({**workflow, "show": node("PreviewImage", images=["decode", 0])}))
    options = [
        "--forecast",
        3,
        "--size=tiny",
        "--flag=--cpu",
        "--comfyui",
        COMFYUI,
        "--models",
        MODELS,
        "--out",
        tmp_path,
    ]
    status, output = cli("bench", "trained", tmp_path / "mine.json", "forecast", *options)
    assert status == 0, output
    assert "The trained model could not be downloaded" in output
    assert re.search(r"^forecast: 4 real steps of 12, .*, PSNR \d+\.\d dB\nfewer steps: .* dB", output, re.MULTILINE), (
        output
    )
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("PSNR") == 2
    assert {path.name for path in tmp_path.glob("mine*.png")} == {
        f"mine-json-{name}.png" for name in ("stock", "forecast", "fewer-steps")
    }
    assert "from 1 to 6" in cli("bench", *options, "--forecast", 9)[1]


def test_replay_reruns_whole_nodes_with_their_recorded_races_and_says_what_it_skips(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_NINODES_PROFILE", "gfx1151")
    files = [path for name in ("wan", "flux") for path in sorted((CAPTURES / "seeded").glob(f"{name}-*.pkl"))]
    parts = {"noise": ["noise", 0], "guider": ["guider", 0], "sampler": ["euler", 0], "sigmas": ["sigmas", 0]}
    custom = {
        **VIDEO,
        "tune": node("NinodesTuneModel", model=["load", 0]),
        "noise": node("RandomNoise", noise_seed=3),
        "guider": node("CFGGuider", model=["tune", 0], positive=["positive", 0], negative=["negative", 0], cfg=3.0),
        "euler": node("KSamplerSelect", sampler_name="euler"),
        "sigmas": node("BasicScheduler", model=["load", 0], scheduler="simple", steps=2, denoise=1.0),
        "sample": node("NinodesSamplerCustomAdvanced", **parts, latent_image=["empty", 0]),
        "report": node("NinodesReport", after=["sample", 0]),
        "upscaler": node("UpscaleModelLoader", model_name="seeded_esrgan_shallow.safetensors"),
        "flat": node("EmptyImage", width=16, height=12, batch_size=1, color=0x4080C0),
        "upscale": node("NinodesImageUpscaleWithModel", upscale_model=["upscaler", 0], image=["flat", 0]),
        "preview": node("PreviewImage", images=["upscale", 0]),
    }
    with rerunner(Host(COMFYUI, flags=["--cpu"]), [MODELS]) as rerun:
        rerun.server.run(custom)
        files.append(shutil.move(next(rerun.folder.glob("*UpscaleWithModel.pkl")), tmp_path))
        tune, sampled = (shutil.move(next(rerun.folder.glob(f"*{n}.pkl")), tmp_path) for n in ("Model", "Advanced"))
        capture = pickle.loads(Path(sampled).read_bytes())
        for winner in ("collapsed padding", "stock"):
            for race in (each for each in capture["decisions"] if each["name"] == "race"):
                race["arguments"]["times"] = {name: [0, 2 - (name == winner)] for name in race["arguments"]["names"]}
            Path(sampled).write_bytes(pickle.dumps(capture))
            assert rerun(Path(sampled), Settings()).error < 1e-4
            choices = load_capture(next(rerun.folder.glob("*Advanced.pkl")))["outcome"]["choices"]
            assert ("collapsed padding" in choices) == (winner != "stock")

        monkeypatch.setattr(captures, "rerunner", lambda *host: nullcontext(rerun))
        status, output = cli("replay", *files, tune, "--comfyui", COMFYUI, "--models", MODELS)
    assert (status, output.count("the whole node, in ComfyUI  error")) == (0, len(files)), output
    assert re.search("^skipped .*TuneModel.* because this node only hands on", output, re.MULTILINE)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True, capture_output=True
    )
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_pip_install_lays_out_the_same_tree_and_the_main_job_runs(source, wheel, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    site, packs = tmp_path / "site", tmp_path / "Comfy UI" / "custom_nodes"
    packs.mkdir(parents=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run(
        [*pip, wheel if source == "wheel" else f"git+{ROOT.as_uri()}"], check=True, capture_output=True, cwd=tmp_path
    )
    assert {path.name for path in site.iterdir() if "-info" not in path.name} == {"bin", "rocm_ninodes"}
    # -S hides the venv's packages, so this also shows that installing needs no torch.
    subprocess.run([sys.executable, "-S", "-m", "rocm_ninodes", "install", packs.parent], check=True, cwd=site)
    if source == "wheel":
        copy_pack(tmp_path / "clone")
        trees = [
            {path.relative_to(root) for path in root.rglob("[!.]*")}
            for root in (packs / "rocm-ninodes", tmp_path / "clone")
        ]
        assert trees[0] == trees[1]
        with serve(Host(COMFYUI, flags=["--cpu"]), [MODELS], pack=packs) as server:
            job = {
                **with_ours(image_workflow("seeded_flux_narrow.safetensors", 32, 2)),
                "report": node("NinodesReport", after=["decode", 0]),
            }
            assert "with precision fp32. " in server.run(job)["outputs"]["report"]["text"][0]
    assert (packs / "rocm-ninodes" / "nodes" / "extension.py").is_file()
