"""Nodes of another pack, for a real server. They do what popular packs do."""

import gc
import logging
import os
import sys
import time
from ctypes import c_uint32
from types import SimpleNamespace

import comfy.sd
import folder_paths
import nodes
import torch
from comfy_execution.graph_utils import ExecutionBlocker, GraphBuilder

gc.freeze()  # ComfyUI collects after prompts
NODE_CLASS_MAPPINGS = {}
AS_LOADED = {name: dict(vars(node)) for name, node in nodes.NODE_CLASS_MAPPINGS.items() if "Ninodes" not in name}
ASKED = []
SAMPLING = {"model": "MODEL", "positive": "CONDITIONING", "latent_image": "LATENT"}


def ours(name):
    return next(module for key, module in sys.modules.items() if key.endswith(f"ninodes.{name}"))


def their(*outputs, hidden=None, is_list=False, **inputs):
    def register(function):
        declared = {"required": {name: (kind, {}) for name, kind in inputs.items()}, "hidden": hidden or {}}
        members = {
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "run": staticmethod(function),
        }
        members |= {"INPUT_TYPES": classmethod(lambda cls: declared), "OUTPUT_IS_LIST": [is_list] * len(outputs)}
        NODE_CLASS_MAPPINGS[f"Their{function.__name__}"] = type(function.__name__, (), members)

    return register


@their(images="IMAGE", hidden={"prompt": "PROMPT"})
def Saver(images, prompt):
    return {
        "ui": {"prompt": [{key: dict(node) for key, node in prompt.items()}], "pixels": images[0, ::4, ::4].tolist()}
    }


@their("CONDITIONING", text="STRING")
def Prompt(text):
    return ([[torch.randn(1, 8, 4096, generator=torch.Generator().manual_seed(len(text))), {}]],)


@their("CONDITIONING")
def PooledPrompt():
    rows = torch.randn(1, 8, 4096, generator=torch.Generator().manual_seed(0))
    return ([[rows, {"pooled_output": rows[:, 0, :768]}]],)


@their("VAE")
def EmptyLoader():
    """As a checkpoint that holds no VAE."""
    return (None,)


@their("MODEL")
def Loader():
    return (comfy.sd.load_diffusion_model(folder_paths.get_full_path("diffusion_models", "seeded_wan.safetensors")),)


@their("LATENT", **SAMPLING, steps="INT")
def Sampler(model, positive, latent_image, steps):
    return nodes.common_ksampler(model, 7, steps, 2.0, "euler", "simple", positive, positive, latent_image)


@their("LATENT", **SAMPLING, steps="INT")
def Caller(model, positive, latent_image, steps):
    return nodes.KSampler().sample(model, 7, steps, 2.0, "euler", "simple", positive, positive, latent_image)


@their("IMAGE", upscale_model="UPSCALE_MODEL", image="IMAGE")
def Upscaler(upscale_model, image):
    return nodes.NODE_CLASS_MAPPINGS["ImageUpscaleWithModel"].execute(upscale_model, image).args


@their("MODEL", model="MODEL")
def Cache(model):
    kept = {}

    def every_other(apply, given):
        if len(kept) % 2 == 0:
            kept[len(kept)] = apply(given["input"], given["timestep"], **given["c"])
        else:
            kept[len(kept)] = kept[len(kept) - 1]
        return kept[len(kept) - 1]

    (clone := model.clone()).set_model_unet_function_wrapper(every_other)
    clone.add_callback("on_pre_run", lambda patcher: kept.clear())
    return (clone,)


@their("MODEL", model="MODEL")
def Guidance(model):
    (clone := model.clone()).set_model_sampler_post_cfg_function(lambda given: given["denoised"] * 0.9)
    return (clone,)


def _wait_at(gate):
    while os.path.exists(gate):
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.02)


@their("IMAGE", images="IMAGE", gate="STRING")
def Gate(images, gate):
    """It waits while the file `gate` exists."""
    _wait_at(gate)
    return (images,)


@their("MODEL", model="MODEL", seconds="FLOAT", gate="STRING")
def Slow(model, seconds, gate):
    """Guidance that takes its time. While the file `gate` exists, a run waits after the model's third call."""

    def guide(given):
        time.sleep(seconds)
        third = given["model_options"]["transformer_options"]["sample_sigmas"][2]
        if given["sigma"][0] == third:
            _wait_at(gate)
        return given["denoised"]

    (clone := model.clone()).set_model_sampler_post_cfg_function(guide)
    return (clone,)


@their("LATENT", **SAMPLING, steps="INT")
def Expander(model, positive, latent_image, steps):
    graph, settings = GraphBuilder(), {"seed": 7, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple"}
    given = {"model": model, "positive": positive, "negative": positive, "latent_image": latent_image}
    sampler = graph.node("KSampler", **given, **settings, steps=steps, denoise=1.0)
    return {"result": (sampler.out(0),), "expand": graph.finalize()}


@their(serial="STRING")
def Kept(serial):
    return {"ui": {"bytes": [ours("nodes.kept.memory").cache_on(torch.device("cpu")).held()]}}


@their("MODEL")
def Fp8Loader():
    path = folder_paths.get_full_path("diffusion_models", "seeded_wan.safetensors")
    return (comfy.sd.load_diffusion_model(path, {"dtype": torch.float8_e4m3fn}),)


class _Writer(torch.nn.Module):
    __module__ = "comfy.text_encoders"  # it stands for one of stock's
    sample_token = set_clip_options = reset_clip_options = lambda *given: None

    def __init__(self):
        super().__init__()
        self.layer = comfy.ops.manual_cast.Linear(256, 256, bias=False)
        self.layer.weight = torch.nn.Parameter(torch.eye(256).roll(1, 0).to(torch.float8_e4m3fn), False)

    def generate(self, tokens, max_length, **options):
        for _ in range(max_length):
            tokens = [*tokens, int(self.layer(torch.eye(256)[tokens[-1:]]).argmax())]
        return tokens


@their("CLIP")
def Writer():
    """A text encoder in fp8, which goes on through the alphabet."""
    clip, model, cpu = comfy.sd.CLIP(no_init=True), _Writer(), torch.device("cpu")
    vars(clip).update(cond_stage_model=model, patcher=comfy.model_patcher.ModelPatcher(model, cpu, cpu))
    clip.tokenizer_options = {}
    clip.tokenizer = SimpleNamespace(
        tokenize_with_weights=lambda text, *given, **options: list(text.encode()),
        decode=lambda tokens, **options: bytes(tokens).decode(),
    )
    return (clip,)


@their("IMAGE", images="IMAGE", seconds="FLOAT")
def Wait(images, seconds):
    logging.info("waiting, with Windows asked for %s", ASKED[-1] if ASKED else "nothing")
    time.sleep(min(seconds, 0))  # which refuses a negative time
    for _ in range(round(seconds / 0.05)):
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.05)
    return (images,)


@their(serial="STRING")
def Windows(serial):
    """From now on, the pack finds a stand-in for Windows, and a gfx1151."""
    kernel32 = SimpleNamespace(SetThreadExecutionState=lambda flags: ASKED.append(hex(flags.value)))
    ours("rocm_ninodes.device.awake").ctypes = SimpleNamespace(
        windll=SimpleNamespace(kernel32=kernel32), c_uint32=c_uint32
    )
    ours("nodes.run.watch")._hardware = lambda: SimpleNamespace(arch="gfx1151")
    return {"ui": {"asked": list(ASKED)}}


@their("IMAGE", images="IMAGE", count="INT")
def Chatter(images, count):
    logging.info("This is no warning.")
    logging.warning("clip missing: %s", ["text_projection.weight"])
    for number in range(count):
        logging.getLogger("theirs").error("%d %s", number, "and so on " * 30)
    return (images,)


@their(serial="STRING")
def Handlers(serial):
    return {"ui": {"names": [type(handler).__name__ for handler in logging.getLogger().handlers]}}


@their("IMAGE", images="IMAGE")
def Blocker(images):
    return (ExecutionBlocker(None),)


@their("IMAGE", images="IMAGE", is_list=True)
def Sizes(images):
    return ([images, images[:, :16], images],)


@their(action="STRING")
def Meddle(action):
    """Says which of stock's classes are not as they were, after it has wrapped or unwrapped VAE Decode."""
    if action.startswith("wrap"):
        nodes.VAEDecode.decode = lambda self, own=nodes.VAEDecode.decode, **inputs: (1 - own(self, **inputs)[0],)
    elif action.startswith("unwrap"):
        nodes.VAEDecode.decode = AS_LOADED["VAEDecode"]["decode"]
    elif action.startswith(("long", "short")):
        for name in ("sampling.advice", "report.next_steps"):
            ours(f"rocm_ninodes.{name}").LONG_SECONDS = 0 if action.startswith("long") else 10
    now = {name: vars(nodes.NODE_CLASS_MAPPINGS[name]) for name in AS_LOADED}
    changed = [
        name
        for name, before in AS_LOADED.items()
        if any(hasattr(value, "in_place") for value in now[name].values()) or before.keys() - now[name].keys()
    ]
    return {"ui": {"changed": changed}}
