"""On a ComfyUI that we have not seen, the user gets stock's picture, and a sentence on what is off."""

import random
import re

import numpy as np
import pytest
from renamed_host import declared_names, leaned_on, renamed_copy
from switch_server import CLIP, SAVER, changed, pixels, serve_with_another_pack

from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert

HARMLESS_IF_MISSING = frozenset(
    """
    attention_basic attention_split attention_sub_quad calc_cond_batch caption_channels cond_hint_original
    context_window cross_attention_dim forward_orig free_pins memory_estimation_function split_tiles
    throw_exception_if_invalid tiled_scale_multidim token_drop tokens_chunk_size transformer_blocks vae_ratio
    """.split()
)
"""The pack does without these by itself, and loses at most a speed-up, a hint or a progress bar."""
IN_FP8 = {
    "1": node("UNETLoader", unet_name="seeded_flux_fp8_tiny.safetensors", weight_dtype="default"),
    "2": node("CheckpointLoaderSimple", ckpt_name="seeded_flux_narrow.safetensors"),
    "3": node("TheirPooledPrompt"),
    "grey": node("EmptyImage", width=32, height=32, batch_size=1, color=0x808080),
    "4": node("VAEEncode", pixels=["grey", 0], vae=["2", 2]),
    "5": CLIP["5"],
    "decode": node("VAEDecode", samples=["5", 0], vae=["2", 2]),
    "upscaler": node("UpscaleModelLoader", model_name="seeded_esrgan_shallow.safetensors"),
    "6": node("ImageUpscaleWithModel", upscale_model=["upscaler", 0], image=["decode", 0]),
    "text": node("CLIPLoader", clip_name="seeded_clip_l.safetensors", type="stable_diffusion"),
    "words": node("CLIPTextEncode", clip=["text", 0], text="a"),
    "shown": node("PreviewAny", source=["words", 0]),
}
WORKFLOWS = [{key: entry for key, entry in CLIP.items() if key != "7"} | SAVER, IN_FP8 | SAVER]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        few = ["_full_precision_mm", "get_executing_context", *random.Random(0).sample(leaned_on(), 1)]
        metafunc.parametrize("name", leaned_on() if metafunc.config.getoption("--all-renames") else few)


@pytest.fixture(scope="module")
def expected(_models):
    with serve_with_another_pack() as server:
        return [pixels(server.run(workflow)) for workflow in WORKFLOWS]


def with_our_nodes(workflow):
    """Twins, each node that has none, and a forecast that is too short to change anything."""
    ours = changed(convert(workflow).workflow, "5", model=["forecast", 0])
    return ours | {
        "tuned": node("NinodesTuneModel", model=["1", 0]),
        "forecast": node("NinodesForecastSteps", model=["tuned", 0], speed=2.0),
        "report": node("NinodesReport"),
    }


def serving(folder):
    return serve_with_another_pack(comfyui=folder, ROCM_NINODES_SWITCH="on")


def test_each_name_that_the_pack_leans_on_is_checked_or_harmless():
    assert set(leaned_on()) - declared_names() == HARMLESS_IF_MISSING


def test_with_one_name_renamed_the_picture_is_stocks(name, expected, tmp_path):
    with serving(renamed_copy(name, tmp_path / "ComfyUI")) as server:
        for workflow, right in zip(WORKFLOWS, expected, strict=True):
            assert np.abs(pixels(server.run(workflow)) - right).max() < 1e-3, server.log()
            ours = server.run(with_our_nodes(workflow))
            assert np.abs(pixels(ours) - right).max() < 1e-3, server.log()
        log, report = server.log(), ours["outputs"]["report"]["text"][0]
    assert "Traceback" not in log, log
    if name in declared_names():
        lacks = re.findall("ROCm Ninodes does without .* has no (.*)", log)
        assert (0 < len(lacks) == len(set(lacks)), "this ComfyUI has changed" in report) == (True, True), log
        assert all(lack.startswith(f"{name} in ") for lack in lacks), lacks


def test_the_switch_notices_that_it_was_not_reached(expected, tmp_path):
    """This executor looks a node's method up as a pack would, from within the node's context."""
    folder = renamed_copy("first_real_override", tmp_path / "ComfyUI")
    source = (folder / "execution.py").read_bytes()
    for found in (b"f = getattr(obj, func)", b"f = make_locked_method_func(type_obj, func, class_clone)"):
        assert source.count(found) == 1
        source = source.replace(found, b"with CurrentNodeContext(prompt_id, unique_id, index): " + found)
    (folder / "execution.py").write_bytes(source)
    with serving(folder) as server:
        job = server.submit(changed(WORKFLOWS[0], "8", uncached=1))
        assert np.array_equal(pixels(server.wait(job)), expected[0])
        notice = server.call(f"/rocm-ninodes/report/{job}")["notice"]
        assert all("The switch did nothing" in text for text in (notice, server.log()))
