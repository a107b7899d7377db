"""The fixed set of kernel variants, and the cost model that ranks them before any is compiled."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..policy import MIXED

ALIGNMENT = 16
"""Kernels are compiled for channel counts that are multiples of this, and frames that start on as many bytes."""
DEPTH = 32
"""Staged frames and packed filters have their channels padded to a multiple of this."""


class _Signature(NamedTuple):
    """A kernel's arguments by kind, each as names with spaces between them. The others are 32-bit integers."""

    constants: str
    fp32: str
    """Pointers to fp32."""
    stored: str
    """Pointers to the dtype of a run's activations."""
    aligned: str
    """Multiples of ALIGNMENT."""
    operands: str = ""
    """Pointers to the 16-bit dtype that is multiplied."""


_SIGNATURES = {
    "winograd_input": _Signature("BLOCK", "factors scales shifts b v", "x", "x v channels gap"),
    "winograd_output": _Signature("BLOCK", "m a biases", "out", "m out channels gap"),
    "matmul": _Signature(
        "SPLIT ROWS OUTPUTS DEPTH",
        "a b a_peak b_peak out",
        "",
        "a b out outputs channels a_row a_group a_frame out_row out_group",
    ),
    "moments": _Signature("PIXELS BLOCK", "found", "x", "x channels"),
    "norm_terms": _Signature("GROUPS PARTS", "found gains biases scales shifts peak", "", ""),
    "stage": _Signature(
        "PAIRED PIXELS DEPTH STRIP", "factors scales shifts peak", "x", "x staged channels depth", "staged"
    ),
    "pack_filters": _Signature("OUTPUTS DEPTH", "matrix peak", "weight", "packed", "packed"),
    "staged_conv": _Signature(
        "PAIRED PIXELS OUTPUTS DEPTH",
        "peak filter_peak",
        "biases out",
        "staged filters out depth width outputs",
        "staged filters",
    ),
    "implicit_conv": _Signature(
        "PIXELS OUTPUTS DEPTH", "factors scales shifts biases", "x filters out", "x out filters channels outputs"
    ),
}
_REAL = ("gain", "growth", "epsilon")


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel."""

    kernel: str
    dtype: str
    """A `precision`."""
    blocks: tuple[int, ...]
    """Its constant arguments, in order."""
    warps: int
    stages: int = 1
    """With 2, a loop loads its next operands while it multiplies."""

    @property
    def name(self) -> str:
        """Unique among VARIANTS, and fit for a file name."""
        return f"{self.kernel}-{self.dtype}-{'x'.join(map(str, self.blocks))}"

    @property
    def constants(self) -> dict[str, int]:
        """`blocks` by name."""
        return dict(zip(_SIGNATURES[self.kernel].constants.split(), self.blocks, strict=True))

    def argument_type(self, name: str) -> str:
        """In Triton's notation."""
        signature = _SIGNATURES[self.kernel]
        stored, multiplied = ("fp32", "fp16") if self.dtype == MIXED else (self.dtype, self.dtype)
        for names, dtype in ((signature.fp32, "fp32"), (signature.stored, stored), (signature.operands, multiplied)):
            if name in names.split():
                return f"*{dtype}"
        return "constexpr" if name.isupper() else "fp32" if name in _REAL else "i32"

    def is_aligned(self, name: str) -> bool:
        """Whether the compiler may take an argument for a multiple of ALIGNMENT."""
        return name in _SIGNATURES[self.kernel].aligned.split()

    def cost(self, channels: int) -> float:
        """Relative time for a layer with `channels` (for a product, its outputs).

        Every lane is paid for, idle or not. A program costs about 8 lanes more: to set itself up or, in a product,
        to read its rows once again.
        """
        lanes = self.constants.get("OUTPUTS") or self.constants.get("BLOCK", 1)
        return math.ceil(channels / lanes) * (lanes + 8)


def _convolution(dtype: str, paired: int) -> list[Variant]:
    return [
        Variant("stage", dtype, (paired, 32, DEPTH, 32), 4),
        Variant("staged_conv", dtype, (paired, 64, 128, DEPTH), 8, 2),
        Variant("staged_conv", dtype, (paired, 128, 32, DEPTH), 4, 2),
    ]


VARIANTS = (
    *(
        Variant(kernel, "fp32", (block,), block // 32)
        for kernel in ("winograd_input", "winograd_output")
        for block in (32, 128)
    ),
    Variant("matmul", "fp32", (1, 128, 128, 16), 8),
    Variant("matmul", "fp32", (1, 256, 32, 16), 4),
    Variant("matmul", MIXED, (0, 128, 128, 16), 8),
    *(Variant("moments", dtype, (32, 64), 4) for dtype in ("fp32", "bf16", "fp16")),
    *(Variant("norm_terms", dtype, (32, 128), 8) for dtype in ("fp32", "bf16", "fp16")),
    *(Variant("pack_filters", dtype, (32, DEPTH), 8) for dtype in (MIXED, "bf16", "fp16")),
    *(each for dtype in (MIXED, "bf16", "fp16") for each in _convolution(dtype, 0)),
    *_convolution(MIXED, 1),
)
RETIRED = tuple(
    Variant("implicit_conv", dtype, blocks, 4) for dtype in ("bf16", "fp16") for blocks in ((32, 128, 32), (64, 32, 32))
)
"""Built only for a program that asks for them by name."""


def ranked(kernel: str, dtype: str, channels: int) -> list[Variant]:
    """A kernel's variants for a layer, the cheapest first."""
    fitting = (each for each in (*VARIANTS, *RETIRED) if (each.kernel, each.dtype) == (kernel, dtype))
    return sorted(fitting, key=lambda each: each.cost(channels))
