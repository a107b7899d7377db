"""The real ComfyUI in this process, with the pack loaded as ComfyUI loads it."""

import asyncio
import atexit
import copy
import importlib
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from places import COMFYUI, MODELS, ROOT, SIMULATED
from torch.utils._python_dispatch import TorchDispatchMode

BASE = Path(tempfile.mkdtemp(prefix="ninodes-tests-"))
atexit.register(shutil.rmtree, BASE, ignore_errors=True)
sys.path.insert(0, str(COMFYUI))
arguments = importlib.import_module("comfy.cli_args").args
arguments.cpu, arguments.base_directory = not SIMULATED, str(BASE)
arguments.disable_async_offload = arguments.disable_pinned_memory = SIMULATED
arguments.use_pytorch_cross_attention = SIMULATED  # the default on this chip, where torch has AOTriton
importlib.import_module("utils.install_util")  # before `nodes` puts another `utils` on the path, as main.py does
folder_paths, nodes = importlib.import_module("folder_paths"), importlib.import_module("nodes")
comfy = importlib.import_module("comfy")
"""With the modules that `nodes` has imported."""
management = importlib.import_module("comfy.model_management")
VERSION = importlib.import_module("comfyui_version").__version__
IS_OLDEST = VERSION == "0.16.3"
on_one_host = pytest.mark.skipif(IS_OLDEST, reason="it is about our own code, which is the same on every host")

(BASE / "custom_nodes").mkdir()
for kind in ("checkpoints", "diffusion_models", "text_encoders", "upscale_models", "vae", "loras"):
    (BASE / "models" / kind).mkdir(parents=True)
    folder_paths.add_model_folder_path(kind, str(MODELS / kind))
for name in (
    "custom_sampler",
    "easycache",
    "model_advanced",
    "hooks",
    "wan",
    "freelunch",
    "apg",
    "model_downscale",
    "upscale_model",
):
    assert asyncio.run(nodes.load_custom_node(str(COMFYUI / "comfy_extras" / f"nodes_{name}.py")))
assert asyncio.run(nodes.load_custom_node(str(ROOT)))


def pack(module):
    """A module of the pack as ComfyUI has imported it."""
    return importlib.import_module(
        f"{nodes.NODE_CLASS_MAPPINGS['NinodesVAEDecode'].__module__.split('.nodes.')[0]}.{module}"
    )


NinodesError = pack("rocm_ninodes.errors").NinodesError
seeded = pack("nodes.probe.seeded")


def call(node_id, **inputs):
    """Run a node with its default widget values. One output comes bare."""
    node = nodes.NODE_CLASS_MAPPINGS[node_id]
    for name, (kind, *options) in node.INPUT_TYPES()["required"].items():
        settings = options[0] if options else {}
        if name not in inputs:
            inputs[name] = settings["default"] if "default" in settings else settings.get("options", kind)[0]
    result = getattr(node(), node.FUNCTION)(**inputs)
    result = asyncio.run(result) if asyncio.iscoroutine(result) else result
    outputs = getattr(result, "args", result)
    return outputs[0] if isinstance(outputs, tuple) and len(outputs) == 1 else outputs


def latent(*shape, seed=0):
    return {"samples": torch.randn(shape, generator=torch.Generator().manual_seed(seed))}


def prompt(width=4096, tokens=6, length=6, seed=1):
    rows = torch.zeros(1, length, width)
    rows[:, :tokens] = latent(tokens, width, seed=seed)["samples"]
    return [[rows, {"pooled_output": latent(1, 768, seed=seed)["samples"]}]]


def error_between(result, expected):
    result, expected = (each["samples"] if isinstance(each, dict) else each for each in (result, expected))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return float((result - expected).abs().max() / max(1, expected.abs().max()))


class Operations(TorchDispatchMode):
    """Notes the first tensor of each convolution and matrix product, and the TF32 flag at that moment."""

    def __init__(self):
        super().__init__()
        self.convolved, self.dtypes, self.tf32 = [], set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if any(word in name for word in ("conv", "linear", "mm")) and "reorder" not in name:
            self.dtypes.add(args[0].dtype)
            self.tf32.add(torch.backends.cuda.matmul.fp32_precision)
            if "conv" in name:
                self.convolved.append(args[0].shape)
        return func(*args, **(kwargs or {}))


def with_model(vae, build, channels, pixels):
    """A copy of a causal video VAE around a narrow model, where the loader knows only the full size."""
    other = copy.copy(vae)
    other.first_stage_model, other.latent_channels = build().eval().to(vae.vae_dtype), channels
    other.first_stage_model.load_state_dict(seeded.draw("narrow", build))
    other.patcher = type(vae.patcher)(other.first_stage_model, vae.device, torch.device("cpu"))
    other.upscale_ratio, other.downscale_ratio = (
        (each[0], pixels, pixels) for each in (vae.upscale_ratio, vae.downscale_ratio)
    )
    return other


def newer_video_vae(family, wan_vae):
    from comfy.ldm.wan.vae2_2 import WanVAE

    if family == "WAN 2.2":
        return with_model(
            wan_vae, lambda: WanVAE(dim=8, dec_dim=24, z_dim=48, temperal_downsample=[False, True, True]), 48, 16
        )
    if family == "HunyuanVideo 1.5":
        return with_model(wan_vae, lambda: seeded.hunyuan_model((8, 16, 32, 64, 64)), 32, 16)
    return call("VAELoader", vae_name=f"seeded_{family.lower().replace('-', '').replace('.', '')}_vae_tiny.safetensors")


@contextmanager
def reference_kernels():
    """Within this block our convolutions take the kernels' path on a CPU, with a reference in each kernel's place."""
    variants = pack("rocm_ninodes.kernels.ops").VARIANTS.values()
    launches = {each: lambda grid, *arguments, each=each: each.reference(*arguments) for each in variants}
    kernels = pack("rocm_ninodes.kernels.launch").Kernels(launches, "references", forced=True)
    with ExitStack() as undo:
        for module in ("nodes.vae.exact", "nodes.run.operations"):
            undo.enter_context(mock.patch.object(pack(module), "kernels_for", return_value=kernels))
        yield
