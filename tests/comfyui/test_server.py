"""A real server, started with --bf16-vae and the gfx1151 policy."""

import json
import time

import numpy as np
import psutil
import pytest
from comfy_host import on_one_host
from PIL import Image
from places import COMFYUI, MODELS
from switch_server import changed, messages

from rocm_ninodes.bench.runner import run_once
from rocm_ninodes.bench.workflows import image_workflow, video_workflow, with_ours
from rocm_ninodes.commands.server import Host, serve
from rocm_ninodes.workflows.building import node, probe_node
from rocm_ninodes.workflows.legacy import SUCCESSORS

IMAGE = image_workflow("seeded_flux.safetensors", 16, 2)
VIDEO = video_workflow("seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors", 32, 5, 2)


@pytest.fixture(scope="module")
def server(seeded_models):
    with serve(
        Host(COMFYUI, flags=["--cpu", "--bf16-vae"], environment={"ROCM_NINODES_PROFILE": "gfx1151"}), [MODELS]
    ) as running:
        yield running


def saving(workflow):
    return {**workflow, "save": node("SaveImage", images=["decode", 0], filename_prefix=f"p{time.monotonic_ns()}")}


def picture(server, workflow):
    name = server.run(saving(workflow))["outputs"]["save"]["images"][-1]["filename"]
    return np.asarray(Image.open(server.folder / "output" / name), dtype=int)


def test_the_main_job_convolves_in_fp32_where_stock_uses_bf16(server):
    def convolved_in(workflow):
        prefix = run_once(server, workflow, ["decode"], "profile")[0]["decode"].prefix
        events = json.loads(prefix.with_suffix(".trace.json").read_bytes())["traceEvents"]
        return {event["args"]["Input type"][0] for event in events if event.get("name") == "aten::convolution"}

    assert convolved_in(with_ours(IMAGE)) == {"float"}
    assert convolved_in(IMAGE) == {"c10::BFloat16"}
    ours, stock = picture(server, with_ours(IMAGE)), picture(server, IMAGE)
    assert ours.std() > 10
    assert np.abs(ours - stock).mean() < 1.5
    assert "NinodesVAEDecode: exact KL decode to 1 x 16x16 in fp32, tile 1024" in server.log()


def test_a_replaced_file_gives_the_new_weights(server):
    path = server.folder / "models" / "diffusion_models" / "swapped.safetensors"
    path.parent.mkdir(parents=True)
    weights, workflow = (
        (MODELS / "diffusion_models" / "seeded_wan.safetensors").read_bytes(),
        with_ours(changed(VIDEO, "load", unet_name=path.name)),
    )
    path.write_bytes(weights)
    before = picture(server, workflow)
    path.write_bytes(weights[:-100_000] + bytes(100_000))
    assert np.abs(picture(server, workflow) - before).max() > 0


def test_a_prompt_of_the_earlier_pack_runs_without_it(server):
    old = {key: node(each["class_type"], **each["inputs"]) for key, each in VIDEO.items()}
    old["load"] = node("ROCmDiffusionLoader", unet_name="seeded_wan.safetensors")
    old["sample"] = node("ROCMOptimizedKSampler", **VIDEO["sample"]["inputs"], use_rocm_optimizations=True)
    extras = {
        "tile_size": 768,
        "overlap": 96,
        "use_rocm_optimizations": True,
        "precision_mode": "auto",
        "batch_optimization": True,
    }
    old["decode"] = node("ROCMOptimizedVAEDecode", **VIDEO["decode"]["inputs"], **extras)
    assert np.abs(picture(server, old) - picture(server, with_ours(VIDEO, ["load", "sample", "decode"]))).max() == 0
    offered, known = server.call("/node_replacements"), server.call("/object_info")
    for name in SUCCESSORS:
        (replacement,) = offered[name]
        inputs = known[replacement["new_node_id"]]["input"]
        mapped = {each["new_id"] for each in replacement["input_mapping"]} - {"control_after_generate"}
        assert inputs["required"].keys() <= mapped <= {*inputs["required"], *inputs.get("optional", ())}


def test_cancel_ends_a_long_decode_within_it(server):
    workflow = with_ours({**IMAGE, "sample": probe_node("Noise", shape=[60, 16, 8, 8])})
    *heard, end = messages(server, saving(workflow), cancel_in="decode")
    bars = [message["data"] for message in heard if message["type"] == "progress"]
    assert (end["type"], end["data"]["node_id"]) == ("execution_interrupted", "decode")
    assert max(bar["value"] / bar["max"] for bar in bars if bar["node"] == "decode") < 0.25


@on_one_host
def test_50_mixed_jobs_leave_memory_flat_and_stock_unchanged(server):
    def resident():
        server.call("/free", {"unload_models": True, "free_memory": True})
        run_once(server, {"settle": probe_node("Noise", shape=[1])}, ["settle"])
        return psutil.Process(server.process.pid).memory_info().rss

    before, outcomes, memory = [picture(server, each) for each in (IMAGE, VIDEO)], [], []
    wrong = {**VIDEO, "sample": probe_node("Noise", shape=[1, 4, 2, 4, 4])}
    endless = changed(VIDEO, "sample", steps=9999)
    for index in range(50):
        workflow = [VIDEO, wrong, changed(VIDEO, "sample", cfg=1.0), endless, IMAGE][index % 5]
        queued = saving(with_ours(changed(workflow, "sample", seed=index) if workflow is not wrong else wrong))
        end = messages(server, queued, cancel_in="sample" if workflow is endless else None)[-1]
        outcomes.append(end["type"].removeprefix("execution_"))
        if index in (14, 49):
            memory.append(resident())
    assert outcomes == ["success", "error", "success", "interrupted", "success"] * 10
    assert memory[1] - memory[0] < 64 << 20
    assert all(np.array_equal(picture(server, each), old) for each, old in zip((IMAGE, VIDEO), before, strict=True))
