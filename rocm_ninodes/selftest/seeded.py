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
    weights: dict[str, Tensor] = {}

    def layer(name: str, *shape: int, gain: float = 1.0) -> None:
        weights.update(_layer(f"decoder.{name}", *shape, gain=gain))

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


def wan_decoder(width: int) -> dict[str, Tensor]:
    """The weights of WAN 2.1's decoder. The real one has a width of 96."""
    weights: dict[str, Tensor] = {}

    def norm(name: str, *shape: int) -> None:
        weights[f"decoder.{name}.gamma"] = 1 + seeded(name, *shape, scale=0.02)

    def layer(name: str, *shape: int, gain: float = 1.0) -> None:
        weights.update(_layer(f"decoder.{name}", *shape, gain=gain))

    def block(name: str, inputs: int, outputs: int) -> None:
        for index, channels in ((0, inputs), (3, outputs)):
            norm(f"{name}.residual.{index}", channels, 1, 1, 1)
            layer(f"{name}.residual.{index + 2 + index // 3}", outputs, channels, 3, 3, 3)
        if inputs != outputs:
            layer(f"{name}.shortcut", outputs, inputs, 1, 1, 1)

    channels = 4 * width
    weights |= _layer("conv2", 16, 16, 1, 1, 1)
    layer("conv1", channels, 16, 3, 3, 3)
    block("middle.0", channels, channels)
    norm("middle.1.norm", channels, 1, 1)
    layer("middle.1.to_qkv", 3 * channels, channels, 1, 1)
    layer("middle.1.proj", channels, channels, 1, 1)
    block("middle.2", channels, channels)
    for level, multiple in enumerate((4, 4, 2, 1)):
        for index in range(3):
            block(f"upsamples.{4 * level + index}", channels, multiple * width)
            channels = multiple * width
        if level < 2:
            layer(f"upsamples.{4 * level + 3}.time_conv", 2 * channels, channels, 3, 1, 1)
        if level < 3:
            layer(f"upsamples.{4 * level + 3}.resample.1", channels // 2, channels, 3, 3)
            channels //= 2
    norm("head.0", channels, 1, 1, 1)
    layer("head.2", 3, channels, 3, 3, 3, gain=0.5)
    return weights


def _layer(name: str, *shape: int, gain: float = 1.0) -> dict[str, Tensor]:
    """A matrix that keeps the variance, or a norm's gains."""
    noise = seeded(f"{name}.weight", *shape)
    weight = noise * gain / math.sqrt(noise[0].numel()) if shape[1:] else 1 + 0.02 * noise
    return {f"{name}.weight": weight, f"{name}.bias": seeded(f"{name}.bias", shape[0], scale=0.02)}
