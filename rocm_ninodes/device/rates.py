"""The rates that the paper clock assumes for gfx1151. Owners report them, but for those of our own kernels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """In bytes and floating-point operations a second."""

    bandwidth: float = 212e9
    fp32: float = 3e12
    linear: float = 33e12
    """A linear layer in 16 bits, by torch."""
    product: float = 25e12
    """Torch's other products in 16 bits, such as that of an unfolded convolution."""
    stock_attention: float = 15e12
    """Torch's attention in 16 bits, on keys and values as today's ComfyUI lays them out."""
    fused_linear: float = 36e12
    fused_attention: float = 31e12
    """These two are the low ends of what others have measured for kernels with the same counts in their loops."""
    fused_convolution: float = 25e12
    """Our other kernels that use the matrix units."""
