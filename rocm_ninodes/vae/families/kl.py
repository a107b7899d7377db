"""The KL autoencoder of SD1.5, SDXL, SD3, Flux.1 and Flux.2, with ComfyUI's weight names."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ..conv3x3 import conv3x3
from ..layers import conv1x1, group_norm, self_attention
from ..workspace import Workspace
from .record import Family, Network, Scales

_LATENT_NORM_EPSILON = 1e-4


def decode(ws: Workspace, z: Tensor) -> Iterator[Tensor]:
    """`[1, h, w, C] -> [1, H, W, 3]`, in about -1 to 1."""
    if "bn.running_mean" in ws.weights:  # Flux.2 normalises its latent and packs 2x2 pixels into channels
        mean, deviation = _latent_norm(ws)
        z = functional.pixel_shuffle((z.to(ws.device) * deviation + mean).movedim(3, 1), 2).movedim(1, 3)
    x = ws.admit(z)
    if "post_quant_conv.weight" in ws.weights:
        x = conv1x1(ws, "post_quant_conv", x)

    x = conv3x3(ws, "decoder.conv_in", x)
    x = _middle(ws, "decoder.mid", x)
    for level in reversed(range(ws.count("decoder.up.{}.block.0.conv1.weight"))):
        x = _blocks(ws, f"decoder.up.{level}.block", x)
        if level:
            x = conv3x3(ws, f"decoder.up.{level}.upsample.conv", x, scale=2)
    yield conv3x3(ws, "decoder.conv_out", x, before=group_norm(ws, "decoder.norm_out", x))


def encode(ws: Workspace, image: Tensor) -> Iterator[Tensor]:
    """`[1, H, W, 3] -> [1, h, w, C]`, the mean of the latent's distribution."""
    x = conv3x3(ws, "encoder.conv_in", ws.admit(image))
    levels = ws.count("encoder.down.{}.block.0.conv1.weight")
    for level in range(levels):
        x = _blocks(ws, f"encoder.down.{level}.block", x)
        if level < levels - 1:
            x = ws.compact(conv3x3(ws, f"encoder.down.{level}.downsample.conv", x, scale=0.5))
    x = _middle(ws, "encoder.mid", x)
    x = conv3x3(ws, "encoder.conv_out", x, before=group_norm(ws, "encoder.norm_out", x))

    if "quant_conv.weight" in ws.weights:
        x = conv1x1(ws, "quant_conv", x)
    z = x[..., : x.shape[3] // 2]
    if "bn.running_mean" in ws.weights:
        mean, deviation = _latent_norm(ws)
        z = (functional.pixel_unshuffle(z.movedim(3, 1), 2).movedim(1, 3) - mean) / deviation
    yield z


def _latent_norm(ws: Workspace) -> tuple[Tensor, Tensor]:
    mean, variance = (ws.weight(f"bn.running_{part}", torch.float32) for part in ("mean", "var"))
    return mean, torch.sqrt(variance + _LATENT_NORM_EPSILON)


def _blocks(ws: Workspace, name: str, x: Tensor) -> Tensor:
    for index in range(ws.count(name + ".{}.conv1.weight")):
        x = _residual(ws, f"{name}.{index}", x)
    return x


def _middle(ws: Workspace, name: str, x: Tensor) -> Tensor:
    x = _residual(ws, f"{name}.block_1", x)
    x = self_attention(ws, f"{name}.attn_1", x, group_norm(ws, f"{name}.attn_1.norm", x, silu=False))
    return _residual(ws, f"{name}.block_2", x)


def _residual(ws: Workspace, name: str, x: Tensor) -> Tensor:
    h = conv3x3(ws, f"{name}.conv1", x, before=group_norm(ws, f"{name}.norm1", x))
    if f"{name}.nin_shortcut.weight" in ws.weights:
        x = conv1x1(ws, f"{name}.nin_shortcut", x, keep=[h])
    return conv3x3(ws, f"{name}.conv2", h, before=group_norm(ws, f"{name}.norm2", h), add_to=x)


def _scales(names: Collection[str]) -> Scales:
    halvings = max(sum(name.endswith(f".{way}sample.conv.weight") for name in names) for way in ("up", "down"))
    return Scales(2 ** (halvings + ("bn.running_mean" in names)))


KL = Family(
    name="KL",
    networks={
        "decode": Network(decode, "decoder.mid.attn_1.q.weight", ("decoder.", "post_quant_conv.", "bn.running_")),
        "encode": Network(encode, "encoder.mid.attn_1.q.weight", ("encoder.", "quant_conv.", "bn.running_")),
    },
    scales=_scales,
    classes={
        "comfy.ldm.models.autoencoder": ("AutoencoderKL", "AutoencodingEngine", "DiagonalGaussianRegularizer"),
        "comfy.ldm.modules.diffusionmodules.model": (
            *("Encoder", "Decoder", "ResnetBlock", "AttnBlock", "Upsample", "Downsample"),
        ),
        "comfy.ops": ("Conv2d", "GroupNorm"),
    },
)
