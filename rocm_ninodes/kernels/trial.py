"""Every kernel against its eager reference, on odd sizes. It runs in a process of its own."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..flags import strict_math
from ..policy import DTYPES
from ..race import agrees
from . import reference
from .launch import Launch, load
from .variants import VARIANTS, Variant

_HEIGHT, _WIDTH, _CHANNELS, _OUTPUTS = 11, 13, 48, 80


def check(variant: Variant, launch: Launch, device: torch.device) -> None:
    """Raise ArithmeticError unless a variant computes what its reference does."""
    dtype = DTYPES[variant.dtype]
    for grid, arguments, written in _calls(variant, device, dtype):
        expected = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        getattr(reference, variant.kernel)(*expected)
        launch(grid, *arguments)
        if not agrees(arguments[written], expected[written], max(1e-5, 2 * torch.finfo(dtype).eps)):
            raise ArithmeticError(f"{variant.name} differs from its reference")


def _calls(
    variant: Variant, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[tuple[int, int, int], list[Any], int]]:
    """A grid, the arguments, and which of them is written: for each way of reading, of writing and of upsampling."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, kind: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, kind)

    frame = partial(noise, kind=dtype)
    for mode, zoom, origin in ((0, 1, 0), (1, 0, 6), (2, 0, 0)):
        source = [frame(_HEIGHT, _WIDTH, _CHANNELS), noise(_HEIGHT, _WIDTH), noise(_CHANNELS), noise(_CHANNELS)]
        span, step, points = (5, 3, 7) if zoom else (8, 6, 8)
        size, gain, add = (_HEIGHT << zoom, _WIDTH << zoom), 1 - mode / 4, mode % 2
        if variant.kernel == "winograd_input":
            sizes = [_HEIGHT, _WIDTH, _CHANNELS, origin, origin, 3, span, step, points]
            grid = (6, math.ceil(_CHANNELS / variant.blocks[0]), 1)
            yield grid, [*source, noise(8, 8), noise(6, points**2, _CHANNELS), mode, *sizes], 5
        elif variant.kernel == "winograd_output":
            tensors = [noise(6, points**2, _OUTPUTS), noise(8, 8), noise(_OUTPUTS), noise(*size, _OUTPUTS)]
            grid = (6, math.ceil(_OUTPUTS / variant.blocks[0]), 1)
            yield grid, [*tensors, gain, add, *size, _OUTPUTS, origin, origin, 3, points], 3
        else:
            area = [size[0] - origin, size[1] - origin - 1]
            tensors = [frame(3, 3, _CHANNELS, _OUTPUTS) / 16, noise(_OUTPUTS), frame(*size, _OUTPUTS)]
            sizes = [_HEIGHT, _WIDTH, _CHANNELS, _OUTPUTS, origin, origin, *area, zoom]
            grid = (math.ceil(math.prod(area) / variant.blocks[0]), math.ceil(_OUTPUTS / variant.blocks[1]), 1)
            yield grid, [*source, *tensors, mode, gain, add, *sizes], 6


def main() -> None:
    """`TARGET DEVICE DTYPE`"""
    target, name, dtype = sys.argv[1:]
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    torch.backends.cudnn.enabled = False  # MIOpen can take minutes over a first convolution
    with strict_math():
        for variant, launch in load([each for each in VARIANTS if each.dtype == dtype], target).items():
            check(variant, launch, device)
