"""`convert` on what stock's own nodes save."""

import asyncio
import io
import json
from types import SimpleNamespace

import pytest
import torch
from comfy_host import BASE, IS_OLDEST, nodes
from PIL import Image
from places import COMFYUI, ROOT

from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert, convert_file
from rocm_ninodes.workflows.files import read_workflow

API = {"1": node("VAELoader", vae_name="灯塔 é.safetensors")}
UI = convert(json.loads((ROOT / "example_workflows" / "SDXL.json").read_bytes()), to_stock=True).workflow
FRAMES = torch.rand(3, 16, 16, 3, generator=torch.Generator().manual_seed(0))


def video():
    from comfy_api.latest import InputImpl, Types

    return {"video": InputImpl.VideoFromComponents(Types.VideoComponents(FRAMES, 4)), "format": "auto", "codec": "auto"}


def svg():
    from comfy_api.latest import io as types

    return {"svg": types.SVG.Type([io.BytesIO(b'<svg xmlns="http://www.w3.org/2000/svg"></svg>')])}


EXR = {"format": "exr", "bit_depth": "32-bit float", "input_color_space": "sRGB"}
SAVERS = {
    "SaveAnimatedPNG": lambda: {"images": FRAMES, "fps": 4, "compress_level": 1},
    "SaveAnimatedWEBP": lambda: {"images": FRAMES, "fps": 4, "lossless": False, "quality": 9, "method": "default"},
    "SaveWEBM": lambda: {"images": FRAMES, "fps": 4, "codec": "vp9", "crf": 40},
    "SaveVideo": video,
    "SaveSVGNode": svg,
    **({} if IS_OLDEST else {"SaveImageAdvanced": lambda: {"images": FRAMES[:1], "format": EXR}}),
}


@pytest.fixture(scope="module", autouse=True)
def _savers():
    for name in ("images", "video"):
        assert asyncio.run(nodes.load_custom_node(str(COMFYUI / "comfy_extras" / f"nodes_{name}.py")))


@pytest.mark.parametrize("saver", SAVERS)
def test_a_saved_picture_or_animation_gives_its_workflow(saver, tmp_path, monkeypatch):
    kind, inputs = nodes.NODE_CLASS_MAPPINGS[saver], SAVERS[saver]()
    monkeypatch.setattr(kind, "hidden", SimpleNamespace(prompt=API, extra_pnginfo={"workflow": UI}))
    if saver == "SaveVideo" and "DYNAMIC" in str(kind.INPUT_TYPES()):
        inputs["codec"] = {"codec": "auto"}
    kind.execute(filename_prefix=saver, **inputs)
    (path,) = (BASE / "output").glob(f"{saver}_*")
    assert read_workflow(path) == API
    convert_file(path, tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_bytes()) == convert(UI).workflow
    if path.suffix == ".png":
        convert_file(path, tmp_path / "out.png")
        with Image.open(tmp_path / "out.png") as picture:
            assert (picture.n_frames, read_workflow(tmp_path / "out.png")) == (3, convert(API).workflow)
