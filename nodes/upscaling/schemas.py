"""The node that takes an upscale model."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ...rocm_ninodes.accuracy import UPSCALE_MIXED_WORDS, UPSCALE_PRECISIONS
from ..run.fallback import unless_changed
from ..run.running import perform
from ..schema import Node, node_schema, precision_input
from .tiles import upscale

_NAME = "ImageUpscaleWithModel"


class NinodesImageUpscaleWithModel(Node):
    """Stock's ImageUpscaleWithModel, with our convolutions."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        precision = (
            "How finely the model calculates. auto gives stock's picture. "
            f"mixed is faster on a GPU, and {UPSCALE_MIXED_WORDS}."
        )
        return node_schema(
            _NAME,
            "Upscale Image (using Model)",
            "Enlarges pictures or a clip with an upscale model: the same picture as stock, sooner and in less memory.",
            [
                io.UpscaleModel.Input("upscale_model", tooltip="From Load Upscale Model. It stays as it is."),
                io.Image.Input("image", tooltip="A picture, a batch of pictures, or a clip's frames."),
                precision_input(precision, UPSCALE_PRECISIONS),
            ],
            [io.Image.Output(tooltip="The same, enlarged by the model's own factor.")],
            ["upscale", "upscaler", "esrgan", "super resolution", "enlarge", "slow", "out of memory"],
        )

    @classmethod
    def execute(cls, upscale_model: Any, image: Tensor, precision: str = "auto") -> io.NodeOutput:
        device = getattr(getattr(upscale_model, "patcher", None), "load_device", None)
        work = unless_changed(_NAME, upscale, lambda outputs: outputs[0])
        inputs = {"upscale_model": upscale_model, "image": image, "precision": precision}
        return io.NodeOutput(perform(f"Ninodes{_NAME}", "upscale", device, work, **inputs))
