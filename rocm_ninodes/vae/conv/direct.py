"""Convolution algorithms that do every multiplication, and so suit any dtype."""

import torch
from torch import Tensor
from torch.nn import functional

from ..workspace import Workspace
from .description import Conv, Kernel


def direct(ws: Workspace, conv: Conv) -> Kernel:
    """Torch's own 2D convolution. Where that unfolds its input, it unfolds one block."""
    weight, bias, k = conv.weight, conv.bias, conv.outputs
    if conv.scale == 2:
        # Each of the four pixels that a source pixel becomes sees only 2x2 source pixels.
        merge = torch.tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], dtype=torch.float32, device=ws.device)
        weight = torch.einsum("pay,qbx,kctyx->pqkctab", merge, merge, weight.float()).flatten(0, 2).to(ws.dtype)
        bias = bias.repeat(4)
    filters = [tap.contiguous(memory_format=torch.channels_last) for tap in weight.unbind(2)]
    stride = 2 if conv.scale < 1 else 1

    def kernel(block: Tensor) -> Tensor:
        count = len(block) - conv.taps + 1
        images = block.permute(0, 3, 1, 2)[:, :, stride - 1 :, stride - 1 :]
        result = functional.conv2d(images[:count], filters[0], bias, stride)
        for tap in range(1, conv.taps):
            result += functional.conv2d(images[tap : tap + count], filters[tap], None, stride)
        result = result.permute(0, 2, 3, 1)
        if conv.scale != 2:
            return result

        height, width = block.shape[1] - 2, block.shape[2] - 2
        out = ws.buffer("pong", (count, 2 * height, 2 * width, k))
        for phase, part in enumerate(result.split(k, dim=3)):
            y, x = divmod(phase, 2)
            out[:, y::2, x::2] = part[:, y : y + height, x : x + width]
        return out

    return kernel


def shifted(ws: Workspace, conv: Conv) -> Kernel:
    """For a layer with few outputs: one GEMM for all filter positions, then a sum of its shifted slices."""
    filters = conv.weight.permute(2, 3, 4, 0, 1).reshape(-1, conv.inputs)

    def kernel(block: Tensor) -> Tensor:
        frames, height, width, _ = block.shape
        parts = ws.buffer("pong", (len(filters), frames * height * width))
        torch.mm(filters, block.flatten(0, 2).T, out=parts)
        plane, position = parts.shape[1], parts.shape[1] * conv.outputs
        # A step to the next filter position is also a step of one frame, row or pixel.
        window = parts.as_strided(
            (conv.taps, 3, 3, conv.outputs, frames - conv.taps + 1, height - 2, width - 2),
            (9 * position + height * width, 3 * position + width, position + 1, plane, height * width, width, 1),
        )
        return window.sum((0, 1, 2)).permute(1, 2, 3, 0) + conv.bias

    return kernel
