"""Matrix products in oneDNN, with the signature of `operations/products.py`."""

import torch
from torch import Tensor

from ...device.halves import FindPeak
from ..products import Product


def onednn(weights: Tensor) -> Product:
    """One oneDNN GEMM for each group. MKL, behind torch's own GEMM, runs at half this speed on Zen 5."""
    matrices = [[matrix.contiguous() for matrix in group.unbind(2)] for group in weights]

    def product(values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor:
        frames = len(out)
        for taps, source, target in zip(matrices, values.unbind(2), out.unbind(2), strict=True):
            rows = source.contiguous()
            result: Tensor = _linear(rows[:frames], taps[0])
            for tap in range(1, len(taps)):
                result += _linear(rows[tap : tap + frames], taps[tap])
            if len(matrices) == 1:
                return result.unsqueeze(2)
            target.copy_(result)
        return out

    return product


def grouped(weights: Tensor) -> Product:
    """One grouped oneDNN convolution: slower to prepare than `onednn`, quicker to run.

    The weights are packed for the first shape that it meets, and any other shape is slow.
    """
    groups, outputs, _, _ = weights.shape
    geometry = ([0, 0], [1, 1], [1, 1], groups)  # padding, stride, dilation
    packed = None

    def product(values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor:
        nonlocal packed
        image = values.flatten(2).unsqueeze(0).permute(0, 3, 1, 2)
        if packed is None:
            filters = weights.mT.contiguous().flatten(0, 1).unsqueeze(2).movedim(3, 1)  # channels last, as it packs
            packed = torch.ops.mkldnn._reorder_convolution_weight(filters, *geometry, image.shape)
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(image, packed, None, *geometry, "none", [], "")
        return torch.unflatten(result[0].permute(1, 2, 0), 2, (groups, outputs))

    return product


def _linear(rows: Tensor, matrix: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, matrix, None, "none", [], "")
    return result


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `onednn` and `grouped` can run."""
    library = torch.backends.mkldnn
    return device.type == "cpu" and dtype == torch.float32 and library.is_available() and bool(library.enabled)


def is_wide(weight: Tensor) -> bool:
    """Whether a layer is so large that oneDNN's plain products suit it best, which a race's few rows do not show."""
    return weight.numel() >= 1 << 22
