"""The commands that start a ComfyUI of their own."""

import json
import re
import subprocess
import sys

import pytest
from places import CAPTURES, COMFYUI, MODELS, ROOT

from rocm_ninodes.bench.cases import image_workflow, node, video_workflow, with_ours
from rocm_ninodes.layout import copy_pack
from rocm_ninodes.server import Host, serve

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
    assert "decodes faster here" in result.stdout
    assert "Weights: seeded_flux_narrow.safetensors" in result.stdout
    assert {path.name for path in tmp_path.glob("*.png")} == {"flux-stock.png", "flux-ours.png", "flux-ours-bf16.png"}
    assert state_of(COMFYUI) == before


def test_bench_runs_built_in_cases_and_a_users_workflow(cli, tmp_path):
    workflow = tmp_path / "my workflow.json"
    workflow.write_text(json.dumps({**VIDEO, "show": node("PreviewImage", images=["decode", 0])}), encoding="utf-16")
    options = ["--size=tiny", "--profile", "--comfyui", COMFYUI, "--models", MODELS, "--out", tmp_path]
    status, output = cli("bench", "load", "encode", workflow, *options)
    assert status == 0, output
    assert "run 3 of 3, ours" in output

    results = json.loads((tmp_path / "results.json").read_bytes())
    ours = results["cases"]["my workflow.json"]["variants"]["ours"]["nodes"]
    assert [each["class_type"] for each in ours.values()] == [
        f"Ninodes{name}" for name in ("UNETLoader", "VAELoader", "KSampler", "VAEDecode")
    ]
    assert all(each["difference"] < 1e-4 and len(set(each["seconds"])) == 3 for each in ours.values())
    assert {row["status"] for row in results["targets"]} == {"not measurable here"}
    assert json.loads((tmp_path / "traces" / "encode" / "ours-encode.json").read_bytes())["traceEvents"]
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 2
    assert cli("bench", "compare", tmp_path, tmp_path)[0] == 0


def test_bench_shows_a_forecast_beside_the_full_run_and_goes_on_without_the_trained_model(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1"), monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    workflow = image_workflow("seeded_flux_narrow.safetensors", 32, 12)
    (tmp_path / "mine.json").write_text(json.dumps({**workflow, "show": node("PreviewImage", images=["decode", 0])}))
    options = ["--forecast", 3, "--size=tiny", "--comfyui", COMFYUI, "--models", MODELS, "--out", tmp_path]
    status, output = cli("bench", "trained", tmp_path / "mine.json", "forecast", *options)
    assert status == 0, output
    assert "The trained model could not be downloaded" in output
    assert re.search(r"^forecast: .* s, PSNR \d+\.\d dB\nfewer steps: .* dB", output, re.MULTILINE)
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("PSNR") == 2
    assert {path.name for path in tmp_path.glob("mine*.png")} == {
        f"mine-json-{name}.png" for name in ("stock", "forecast", "fewer-steps")
    }
    assert "from 1 to 6" in cli("bench", *options, "--forecast", 9)[1]


def test_replay_reruns_whole_nodes_with_the_model_files(cli, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_PROFILE", "gfx1151")
    files = [path for name in ("wan", "flux") for path in sorted((CAPTURES / "seeded").glob(f"{name}-*.pkl"))]
    status, output = cli("replay", *files, "--comfyui", COMFYUI, "--models", MODELS)
    assert (status, output.count("the whole node, in ComfyUI  error")) == (0, len(files)), output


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
            assert "exact KL decode" in server.run(job)["outputs"]["report"]["text"][0]
    assert (packs / "rocm-ninodes" / "nodes" / "extension.py").is_file()
