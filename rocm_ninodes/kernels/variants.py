"""The fixed set of kernel variants, and the cost model that ranks them before any is compiled."""

import math
from dataclasses import dataclass

ALIGNMENT = 16
"""Kernels are compiled for channel counts that are multiples of this, and frames that start on as many bytes."""
_POINTERS = {
    "winograd_input": ("x", "factors", "scales", "shifts", "b", "v"),
    "winograd_output": ("m", "a", "biases", "out"),
    "implicit_conv": ("x", "factors", "scales", "shifts", "filters", "biases", "out"),
}
_IN_RUN_DTYPE = ("x", "filters", "out")


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel."""

    kernel: str
    dtype: str
    blocks: tuple[int, ...]
    """Its constant arguments, in order."""
    warps: int

    @property
    def name(self) -> str:
        """Unique among VARIANTS, and fit for a file name."""
        return f"{self.kernel}-{self.dtype}-{'x'.join(map(str, self.blocks))}"

    def argument_type(self, name: str) -> str:
        """In Triton's notation."""
        if name in _POINTERS[self.kernel]:
            return f"*{self.dtype if name in _IN_RUN_DTYPE else 'fp32'}"
        return "constexpr" if name.isupper() else "fp32" if name == "gain" else "i32"

    def cost(self, channels: int) -> float:
        """Relative time for a layer with `channels` (for a convolution, its outputs).

        A transform pays for every lane, idle or not, and for about 16 more per program to set itself up. A
        convolution rereads its filters for each block of pixels, and its input for each block of outputs; an input
        value counts four times, because it goes through the norm and SiLU again.
        """
        if self.kernel != "implicit_conv":
            return math.ceil(channels / self.blocks[0]) * (self.blocks[0] + 16)
        pixels, outputs, _ = self.blocks
        return math.ceil(channels / outputs) * outputs * (1 / pixels + 4 / outputs)


VARIANTS = (
    *(
        Variant(kernel, "fp32", (block,), block // 32)
        for kernel in ("winograd_input", "winograd_output")
        for block in (32, 128)
    ),
    *(
        Variant("implicit_conv", dtype, blocks, 4)
        for dtype in ("bf16", "fp16")
        for blocks in ((32, 128, 32), (64, 32, 32))
    ),
)


def ranked(kernel: str, dtype: str, channels: int) -> list[Variant]:
    """A kernel's variants for a layer, the cheapest first."""
    fitting = (each for each in VARIANTS if (each.kernel, each.dtype) == (kernel, dtype))
    return sorted(fitting, key=lambda each: each.cost(channels))
