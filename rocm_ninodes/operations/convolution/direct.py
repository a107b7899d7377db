"""Convolution algorithms that do every multiplication, and so suit any dtype."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...device.constants import on_device
from ...tuning.candidates import in_each_library
from ..context import Context
from .description import Conv, Convolution, Kernel, has_few_outputs
from .gathering import gathered


def folding() -> np.ndarray:
    """`[4, 4, 9]`. Each of the four pixels that a source pixel is upsampled to sees only 2x2 source pixels."""
    merge = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])
    return np.asarray(np.einsum("pay,qbx->pqabyx", merge, merge)).reshape(4, 4, 9)


def folded(conv: Conv) -> tuple[Tensor, Tensor]:
    """A layer's weight and bias. After an upsampling they are those of its source: `[4K, C, taps, 2, 2]` and `[4K]`."""
    if conv.scale != 2:
        return conv.weight, conv.bias
    weight = torch.einsum("pan,kctn->pkcta", on_device(conv.weight.device, folding), conv.weight.float().flatten(3))
    return weight.flatten(0, 1).unflatten(3, (2, 2)).to(conv.weight.dtype), conv.bias.repeat(4)


def interleaved(context: Context, result: Tensor) -> Tensor:
    """What `folded` filters give, `[T, h + 1, w + 1, 4K]`, as the upsampled block, `[T, 2h, 2w, K]`."""
    count, height, width = len(result), result.shape[1] - 1, result.shape[2] - 1
    out = context.buffers.get("pong", (count, 2 * height, 2 * width, result.shape[3] // 4))
    for phase, part in enumerate(result.chunk(4, dim=3)):
        y, x = divmod(phase, 2)
        out[:, y::2, x::2] = part[:, y : y + height, x : x + width]
    return out


def direct(context: Context, conv: Conv) -> Kernel:
    """Torch's own 2D convolution. Where that unfolds its input, it unfolds one block."""
    weight, bias = folded(conv)
    filters = [tap.contiguous(memory_format=torch.channels_last) for tap in weight.unbind(2)]
    stride = 2 if conv.scale < 1 else 1

    def kernel(block: Tensor) -> Tensor:
        count = len(block) - conv.taps + 1
        images = block.permute(0, 3, 1, 2)[:, :, stride - 1 :, stride - 1 :]
        result = functional.conv2d(images[:count], filters[0], bias, stride)
        for tap in range(1, conv.taps):
            result += functional.conv2d(images[tap : tap + count], filters[tap], None, stride)
        result = result.permute(0, 2, 3, 1)
        return interleaved(context, result) if conv.scale == 2 else result

    return kernel


def shifted(context: Context, conv: Conv) -> Kernel:
    """For a layer with few outputs: one GEMM for all filter positions, then a sum of its shifted slices."""
    filters = conv.weight.permute(2, 3, 4, 0, 1).reshape(-1, conv.inputs)

    def kernel(block: Tensor) -> Tensor:
        frames, height, width, _ = block.shape
        parts = context.buffers.get("pong", (len(filters), frames * height * width))
        torch.mm(filters, block.flatten(0, 2).T, out=parts)
        plane, position = parts.shape[1], parts.shape[1] * conv.outputs
        # A step to the next filter position is also a step of one frame, row or pixel.
        window = parts.as_strided(
            (conv.taps, 3, 3, conv.outputs, frames - conv.taps + 1, height - 2, width - 2),
            (9 * position + height * width, 3 * position + width, position + 1, plane, height * width, width, 1),
        )
        return window.sum((0, 1, 2)).permute(1, 2, 3, 0) + conv.bias

    return kernel


def _no_shifting(context: Context, conv: Conv) -> str | None:
    return None if conv.scale == 1 and has_few_outputs(conv) else "it is for a layer with few outputs"


CANDIDATES = [
    *in_each_library(Convolution("direct", partial(gathered, direct, any_size=True), "direct")),
    *in_each_library(Convolution("shifted", partial(gathered, shifted), "direct", _no_shifting)),
]
