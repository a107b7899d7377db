# mypy: ignore-errors
"""The kernels. `reference.py` says what each computes, with the same arguments.

A frame is `[H, W, C]`. Every size is a run-time argument, and every offset into a frame is 64-bit, because an
activation of a 4096 px picture has more than 2**31 values.
"""

from .matmul import matmul
from .moments import moments, norm_terms
from .retired import implicit_conv
from .staged import pack_filters, stage, staged_conv
from .winograd import winograd_input, winograd_output

__all__ = [
    "implicit_conv",
    "matmul",
    "moments",
    "norm_terms",
    "pack_filters",
    "stage",
    "staged_conv",
    "winograd_input",
    "winograd_output",
]
