"""Many matrix products at once, with weights that are prepared once.

Weights `[G, K, C, taps]` give a function `[T + taps - 1, N, G, C] -> [T, N, G, K]`: each of G groups has its own
matrix, summed over `taps` neighbouring frames. The function may use its second argument for the result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]
Backend = Callable[[Tensor], Product]


def blas(weights: Tensor) -> Product:
    """Batched GEMMs, on any device."""
    matrices = [matrix.contiguous().transpose(1, 2) for matrix in weights.unbind(3)]

    def product(values: Tensor, out: Tensor) -> Tensor:
        frames = len(out)
        result = out.flatten(0, 1).transpose(0, 1)
        for tap, matrix in enumerate(matrices):
            result.baddbmm_(values[tap : tap + frames].flatten(0, 1).transpose(0, 1), matrix, beta=min(tap, 1))
        return out

    return product


def onednn(weights: Tensor) -> Product:
    """One grouped oneDNN convolution. MKL, behind torch's GEMM, runs at half this speed on Zen 5."""
    groups, outputs, inputs, taps = weights.shape
    geometry = ([0, 0], [1, 1], [1, 1], groups)  # padding, stride, dilation
    typical = [1, groups * inputs, taps, 256]
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights.flatten(0, 1).unsqueeze(3), *geometry, typical)

    def product(values: Tensor, out: Tensor) -> Tensor:
        image = values.flatten(2).unsqueeze(0).permute(0, 3, 1, 2)
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(image, packed, None, *geometry, "none", [], "")
        return result[0].permute(1, 2, 0).unflatten(2, (groups, outputs))

    return product


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `onednn` can run."""
    library = torch.backends.mkldnn
    return device.type == "cpu" and dtype == torch.float32 and library.is_available() and bool(library.enabled)
