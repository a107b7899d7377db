"""The KL autoencoder of SD1.5, SDXL, SD3, Flux.1 and Flux.2, with ComfyUI's weight names."""

import torch
from torch import Tensor
from torch.nn import functional

from .convolution import conv3x3
from .layers import activate, attend, conv1x1, group_norm
from .workspace import Workspace

_LATENT_NORM_EPSILON = 1e-4


def decode(ws: Workspace, z: Tensor) -> Tensor:
    """`[C, h, w] -> [1, H, W, 3]`, in about -1 to 1."""
    if "bn.running_mean" in ws.weights:  # Flux.2 normalises its latent and packs 2x2 pixels into channels
        mean, variance = (ws.weight(f"bn.running_{part}", torch.float32)[:, None, None] for part in ("mean", "var"))
        z = functional.pixel_shuffle(z * torch.sqrt(variance + _LATENT_NORM_EPSILON) + mean, 2)
    z = z.permute(1, 2, 0)[None]
    x = ws.spare(z, z.shape).copy_(z)
    if "post_quant_conv.weight" in ws.weights:
        x = conv1x1(ws, "post_quant_conv", x)

    x = conv3x3(ws, "decoder.conv_in", x)
    x = _middle(ws, "decoder.mid", x)
    for level in reversed(range(_count(ws, "decoder.up.{}.block.0.conv1.weight"))):
        for index in range(_count(ws, f"decoder.up.{level}.block.{{}}.conv1.weight")):
            x = _residual(ws, f"decoder.up.{level}.block.{index}", x)
        if level:
            x = conv3x3(ws, f"decoder.up.{level}.upsample.conv", x, scale=2)
    return conv3x3(ws, "decoder.conv_out", x, before=group_norm(ws, "decoder.norm_out", x))


def _middle(ws: Workspace, name: str, x: Tensor) -> Tensor:
    x = _residual(ws, f"{name}.block_1", x)
    x = _attention(ws, f"{name}.attn_1", x)
    return _residual(ws, f"{name}.block_2", x)


def _residual(ws: Workspace, name: str, x: Tensor) -> Tensor:
    h = conv3x3(ws, f"{name}.conv1", x, before=group_norm(ws, f"{name}.norm1", x))
    if f"{name}.nin_shortcut.weight" in ws.weights:
        x = conv1x1(ws, f"{name}.nin_shortcut", x)
    return conv3x3(ws, f"{name}.conv2", h, before=group_norm(ws, f"{name}.norm2", h), add_to=x)


def _attention(ws: Workspace, name: str, x: Tensor) -> Tensor:
    h = activate(ws, group_norm(ws, f"{name}.norm", x, silu=False), x)
    parts = ws.buffer("attention", (3, *x.shape))
    q, k, v = (conv1x1(ws, f"{name}.{part}", h, out).flatten(0, 2) for part, out in zip("qkv", parts, strict=True))
    attend(ws, q, k, v, h.flatten(0, 2))
    return x.add_(conv1x1(ws, f"{name}.proj_out", h))


def _count(ws: Workspace, pattern: str) -> int:
    return next(index for index in range(len(ws.weights) + 1) if pattern.format(index) not in ws.weights)
