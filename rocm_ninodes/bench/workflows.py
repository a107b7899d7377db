"""The stock workflows that cases are built from, their twins, and the seeded files that they load."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..commands.server import Workflow
from ..workflows.building import node, probe_node
from ..workflows.twins import PREFIX, WIDGETS

MODEL_FOLDERS = {"ckpt_name": "checkpoints", "unet_name": "diffusion_models", "vae_name": "vae"}
MODEL_FOLDERS["model_name"] = "upscale_models"
"""By the input of a loader that names a file."""


def with_ours(workflow: Workflow, keys: Sequence[str] | None = None) -> Workflow:
    """A copy with our twin in place of each stock node, or of those with these ids."""
    swapped = [key for key in keys or workflow if workflow[key]["class_type"] in WIDGETS]
    return {
        **workflow,
        **{key: {**workflow[key], "class_type": PREFIX + workflow[key]["class_type"]} for key in swapped},
    }


def image_workflow(checkpoint: str, edge: int, steps: int, cfg: float = 1.0) -> Workflow:
    """Load, sample and decode one picture. The sampler fits the empty latent to the model."""
    prompt = partial(probe_node, "Prompt", model=["load", 0], clip=["load", 1])
    return {
        "load": node("CheckpointLoaderSimple", ckpt_name=checkpoint),
        "positive": prompt(text="a lighthouse on a cliff at dawn"),
        "negative": prompt(text="blurry"),
        "empty": node("EmptyLatentImage", width=edge, height=edge, batch_size=1),
        "sample": sampler_node(steps, cfg),
        "decode": node("VAEDecode", samples=["sample", 0], vae=["load", 2]),
    }


def video_workflow(model: str, vae: str, edge: int, frames: int, steps: int) -> Workflow:
    """Load, sample and decode a WAN clip, with prompts of 60 tokens padded to 512 as WAN's text encoder pads them."""
    prompt = partial(probe_node, "Prompt", model=["load", 0], tokens=60, length=512)
    return {
        "load": node("UNETLoader", unet_name=model, weight_dtype="default"),
        "load vae": node("VAELoader", vae_name=vae),
        "positive": prompt(text="waves break on a cliff"),
        "negative": prompt(text="still"),
        "empty": node("EmptyHunyuanLatentVideo", width=edge, height=edge, length=frames, batch_size=1),
        "sample": sampler_node(steps, 5.0),
        "decode": node("VAEDecode", samples=["sample", 0], vae=["load vae", 0]),
    }


def sampler_node(steps: int, cfg: float) -> dict[str, Any]:
    """A KSampler on the nodes "load", "positive", "negative" and "empty"."""
    prompts = {name: [name, 0] for name in ("positive", "negative")}
    method = {"seed": 7, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return node("KSampler", model=["load", 0], **prompts, latent_image=["empty", 0], **method)


def seeded_files(workflows: Sequence[Workflow]) -> list[str]:
    """The seeded model files that workflows name, each with its folder."""
    inputs = (item for workflow in workflows for entry in workflow.values() for item in entry["inputs"].items())
    files = [(MODEL_FOLDERS[key], name) for key, name in inputs if key in MODEL_FOLDERS]
    return sorted({f"{folder}/{name}" for folder, name in files if str(name).startswith("seeded_")})
