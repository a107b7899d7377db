"""The nodes that load files. Their choices come from the stock nodes, so they follow the host's version."""

from collections.abc import Callable
from typing import Any

import nodes as stock
from comfy_api.latest import io

from ...rocm_ninodes.workflows.twins import PREFIX
from ..host.bypassed import may_be_shared
from ..kept.text import tune_clip
from ..run.fallback import unless_changed
from ..run.life import in_force
from ..run.running import perform
from ..sampling.forecasting import set_forecasting
from ..schema import Node, node_schema, vae_precision_input
from . import building
from .absent import missing_in_use
from .files import file_state

_BENEFIT = "with less memory, and says what is wrong with a bad file."


def _choice(node: Any, name: str, tooltip: str) -> io.Combo.Input:
    inputs = node.INPUT_TYPES()
    optional = name not in inputs["required"]
    options, *settings = inputs["optional" if optional else "required"][name]
    advanced = any(setting.get("advanced") for setting in settings)
    return io.Combo.Input(name, options=list(options), tooltip=tooltip, optional=optional, advanced=advanced)


def _clip_inputs(node: Any, *names: str) -> list[io.Combo.Input]:
    return [
        *(_choice(node, name, "A text encoder file.") for name in names),
        _choice(node, "type", "The model family that the prompts are for."),
        _choice(node, "device", "cpu keeps the text encoder off the GPU."),
    ]


def _clip_output() -> io.Clip.Output:
    return io.Clip.Output(tooltip="The text encoder.")


def _load(name: str, work: Callable[..., tuple[Any, ...]], **inputs: Any) -> io.NodeOutput:
    outputs = perform(PREFIX + name, "load", None, unless_changed(name, work), **inputs)
    if name in ("CheckpointLoaderSimple", "UNETLoader") and may_be_shared(name) is None:
        vars(outputs[0]).update(set_forecasting(outputs[0]))
    return io.NodeOutput(*map(tune_clip, outputs))


class NinodesCheckpointLoaderSimple(Node):
    """Stock's CheckpointLoaderSimple on our reader."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        precision = "How finely the model and the VAE are kept. auto suits nearly everyone. fp32 doubles their memory."
        return node_schema(
            "CheckpointLoaderSimple",
            "Load Checkpoint",
            f"Loads a checkpoint {_BENEFIT}",
            [
                _choice(stock.CheckpointLoaderSimple, "ckpt_name", "The checkpoint file."),
                vae_precision_input(precision),
            ],
            [
                io.Model.Output(tooltip="The model, for a sampler."),
                _clip_output(),
                io.Vae.Output(tooltip="The VAE, as from ROCm Tune VAE."),
            ],
            ["load model", "checkpoint", "ckpt", "out of memory"],
        )

    @classmethod
    def state(cls, ckpt_name: str | None = None, **others: Any) -> object:
        return file_state("checkpoints", ckpt_name), missing_in_use(ckpt_name), in_force().forecast_speed

    @classmethod
    def execute(cls, ckpt_name: str, precision: str = "auto") -> io.NodeOutput:
        inputs = {"ckpt_name": ckpt_name, "precision": precision}
        return _load("CheckpointLoaderSimple", building.load_checkpoint, **inputs)


class NinodesUNETLoader(Node):
    """Stock's UNETLoader on our reader."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "default keeps the file as it is. The fp8 choices halve the memory, at some cost in quality."
        return node_schema(
            "UNETLoader",
            "Load Diffusion Model",
            f"Loads a diffusion model {_BENEFIT}",
            [
                _choice(stock.UNETLoader, "unet_name", "The diffusion model file."),
                _choice(stock.UNETLoader, "weight_dtype", tooltip),
            ],
            [io.Model.Output(tooltip="The model, for a sampler.")],
            ["unet loader", "load flux", "load wan", "out of memory"],
        )

    @classmethod
    def state(cls, unet_name: str | None = None, **others: Any) -> object:
        return file_state("diffusion_models", unet_name), in_force().forecast_speed

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str) -> io.NodeOutput:
        inputs = {"unet_name": unet_name, "weight_dtype": weight_dtype}
        return _load("UNETLoader", building.load_denoiser, **inputs)


class NinodesCLIPLoader(Node):
    """Stock's CLIPLoader on our reader."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs, aliases = _clip_inputs(stock.CLIPLoader, "clip_name"), ["text encoder", "t5", "umt5"]
        return node_schema(
            "CLIPLoader", "Load CLIP", f"Loads a text encoder {_BENEFIT}", inputs, [_clip_output()], aliases
        )

    @classmethod
    def state(cls, clip_name: str | None = None, **others: Any) -> str:
        return file_state("text_encoders", clip_name)

    @classmethod
    def execute(cls, clip_name: str, type: str, device: str = "default") -> io.NodeOutput:
        inputs = {"clip_name": clip_name, "type": type, "device": device}
        return _load("CLIPLoader", building.load_text_encoder, **inputs)


class NinodesDualCLIPLoader(Node):
    """Stock's DualCLIPLoader on our reader."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "DualCLIPLoader",
            "Load CLIP (Dual)",
            f"Loads two text encoders {_BENEFIT}",
            _clip_inputs(stock.DualCLIPLoader, "clip_name1", "clip_name2"),
            [_clip_output()],
            ["dualcliploader", "text encoder", "t5"],
        )

    @classmethod
    def state(cls, clip_name1: str | None = None, clip_name2: str | None = None, **others: Any) -> str:
        return file_state("text_encoders", clip_name1, clip_name2)

    @classmethod
    def execute(cls, clip_name1: str, clip_name2: str, type: str, device: str = "default") -> io.NodeOutput:
        inputs = {"clip_name1": clip_name1, "clip_name2": clip_name2, "type": type, "device": device}
        return _load("DualCLIPLoader", building.load_text_encoder, **inputs)


class NinodesVAELoader(Node):
    """Stock's VAELoader on our reader."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        precision = "How finely the VAE is kept and calculates. auto suits nearly everyone."
        return node_schema(
            "VAELoader",
            "Load VAE",
            "Loads a VAE that decodes and encodes sooner and with no seams in any node, and explains a bad file.",
            [_choice(stock.VAELoader, "vae_name", "The VAE file."), vae_precision_input(precision)],
            [io.Vae.Output(tooltip="The VAE, as from ROCm Tune VAE.")],
            ["vae loader"],
        )

    @classmethod
    def state(cls, vae_name: str | None = None, **others: Any) -> str:
        return file_state("vae", vae_name) + file_state("vae_approx", vae_name)

    @classmethod
    def execute(cls, vae_name: str, precision: str = "auto") -> io.NodeOutput:
        return _load("VAELoader", building.load_vae, vae_name=vae_name, precision=precision)
