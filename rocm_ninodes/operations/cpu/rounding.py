"""`mixed` on a CPU, which has no fp16 product with fp32 sums: it rounds the operands, and multiplies in fp32."""

from torch import Tensor

from ...device.halves import FindPeak, peak_of, unit_of
from ..products import Backend, Product


def round_in_place(values: Tensor) -> Tensor:
    """Leave fp32 values with the precision that one half has."""
    unit = unit_of(peak_of(values))
    return values.copy_(values.div_(unit).half()).mul_(unit)


def rounding(backend: Backend, weights: Tensor) -> Product:
    """A backend's product of rounded operands."""
    exact = backend(round_in_place(weights.clone()))

    def product(values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor:
        return exact(round_in_place(values.clone()), out)

    return product
