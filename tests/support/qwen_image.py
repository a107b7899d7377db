"""Qwen-Image 2.1's VAE as diffusers has it, with seeded weights, and those weights under ComfyUI's names."""

import math
import re

import torch

_RENAMED = [
    (r"^quant_conv", "conv1"),
    (r"^post_quant_conv", "conv2"),
    (r"coder\.conv_in", "coder.conv1"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"mid_block\.resnets\.(\d)", lambda found: f"middle.{2 * int(found[1])}.block"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"(down|up)_blocks\.(\d)\.resnets\.(\d)", r"\1samples.\2.\1samples.\3.block"),
    (r"down_blocks\.(\d)\.downsampler", r"downsamples.\1.downsamples.2"),
    (r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.3"),
    *((rf"block\.{name}", f"residual.{at}") for name, at in (("norm1", 0), ("conv1", 2), ("norm2", 3), ("conv2", 6))),
    (r"block\.conv_shortcut", "shortcut"),
]


def reference(**sizes):
    """The model, and its weights as ComfyUI's file has them. Without `sizes` it has the real width."""
    from diffusers import AutoencoderKLQwenImage21

    model, generator, weights = AutoencoderKLQwenImage21(**sizes).eval(), torch.Generator().manual_seed(0), {}
    for name, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("weight"):
            weight.copy_(noise * (0.3 if name == "decoder.conv_out.weight" else 1) / math.sqrt(weight[0].numel()))
        else:
            weight.copy_(name.endswith("gamma") + 0.05 * noise)
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        flat = weight.ndim != 4 or name.endswith(("gamma", "resample.1.weight", "to_qkv.weight", "proj.weight"))
        weights[name] = weight.data if flat else weight.data.unsqueeze(2)
    return model, weights


def decoded(model, clip):
    """`[B, 1, h, w, 64] -> [B, 1, H, W, 4]`, within -1 and 1."""
    return model.decode(clip.movedim(4, 1)).sample.movedim(1, 4)


def encoded(model, clip):
    return model.encode(clip.movedim(4, 1)).latent_dist.mode().movedim(1, 4)
