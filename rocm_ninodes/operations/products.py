"""Many matrix products at once, with weights that are prepared once.

Weights `[G, K, C, taps]` give a function `[T + taps - 1, N, G, C] -> [T, N, G, K]`: each of G groups has its own
matrix, summed over `taps` neighbouring frames. The function may use its second argument for the result.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ..device.halves import FindPeak


class Product(Protocol):
    """`peak` bounds the values, for a product that would otherwise have to find their largest."""

    def __call__(self, values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor: ...


Backend = Callable[[Tensor], Product]


def blas(weights: Tensor) -> Product:
    """Batched GEMMs, on any device."""
    matrices = [matrix.transpose(1, 2) for matrix in weights.unbind(3)]

    def product(values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor:
        frames = len(out)
        result = out.flatten(0, 1).transpose(0, 1)
        for tap, matrix in enumerate(matrices):
            result.baddbmm_(values[tap : tap + frames].flatten(0, 1).transpose(0, 1), matrix, beta=min(tap, 1))
        return out

    return product
