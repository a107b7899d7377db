"""Inputs and weights for the checks, the same on every machine."""

import math
import zlib

import torch
from torch import Tensor


def seeded(label: str, *shape: int, scale: float = 1.0) -> Tensor:
    """Normal noise on the CPU."""
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(label.encode())))


def flux_decoder(width: int) -> dict[str, Tensor]:
    """The weights of the Flux VAE's decoder. The real one has a width of 128."""
    weights = {}

    def layer(name: str, *shape: int, gain: float = 1.0) -> None:
        name = f"decoder.{name}"
        noise = seeded(f"{name}.weight", *shape)
        weights[f"{name}.weight"] = noise * gain / math.sqrt(noise[0].numel()) if shape[1:] else 1 + 0.02 * noise
        weights[f"{name}.bias"] = seeded(f"{name}.bias", shape[0], scale=0.02)

    def block(name: str, inputs: int, outputs: int) -> None:
        for index, channels in ((1, inputs), (2, outputs)):
            layer(f"{name}.norm{index}", channels)
            layer(f"{name}.conv{index}", outputs, channels, 3, 3)
        if inputs != outputs:
            layer(f"{name}.nin_shortcut", outputs, inputs, 1, 1)

    channels = 4 * width
    layer("conv_in", channels, 16, 3, 3)
    layer("mid.attn_1.norm", channels)
    for part in ("q", "k", "v", "proj_out"):
        layer(f"mid.attn_1.{part}", channels, channels, 1, 1)
    for part in ("block_1", "block_2"):
        block(f"mid.{part}", channels, channels)
    for level, multiple in ((3, 4), (2, 4), (1, 2), (0, 1)):
        for index in range(3):
            block(f"up.{level}.block.{index}", channels, multiple * width)
            channels = multiple * width
        if level:
            layer(f"up.{level}.upsample.conv", channels, channels, 3, 3)
    layer("norm_out", channels)
    layer("conv_out", 3, channels, 3, 3, gain=0.5)
    return weights
