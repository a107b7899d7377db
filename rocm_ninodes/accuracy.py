"""The one way to measure an error, and the table of bounds that the nodes, the commands and the docs go by."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .policy import DTYPES, MIXED

LEVELS = 255
"""The steps from black to white in a saved picture."""


class Error(NamedTuple):
    """How far a result is from its reference. All are infinite if the shapes differ, or the result is not finite."""

    largest: float
    """As a share of the full scale, which is the reference's largest magnitude."""
    mean: float
    """On the same scale."""
    rms: float
    """The root mean square, as a share of the reference's own."""


def error_of(result: Tensor, reference: Tensor, least_scale: float = 1.0) -> Error:
    """The full scale is at least `least_scale`, so that a dark picture is judged in pixels of 0 to 1 like any other."""
    if result.shape != reference.shape:
        return Error(math.inf, math.inf, math.inf)
    if not result.numel():
        return Error(0.0, 0.0, 0.0)
    reference = reference.to(torch.promote_types(reference.dtype, torch.float32))
    apart = (result.to(reference) - reference).abs_()
    sizes = torch.stack([apart.max(), apart.mean(), apart.norm(), reference.abs().max(), reference.norm()])
    largest, mean, length, peak, own_length = sizes.tolist()
    if not math.isfinite(largest):
        return Error(math.inf, math.inf, math.inf)
    scale = max(least_scale, peak, 1e-300)
    return Error(largest / scale, mean / scale, length / max(own_length, 1e-300))


class Bound(NamedTuple):
    """The most that each figure of an Error may be."""

    largest: float = math.inf
    mean: float = math.inf
    rms: float = math.inf

    def breach(self, error: Error) -> str | None:
        """What is beyond it, as a phrase."""
        for name, found, limit in zip(("largest", "mean", "root mean square"), error, self, strict=True):
            if found > limit:
                return f"a {name} difference of {found:.2g}, above {limit:.2g}"
        return None


_BF16, _FP16 = torch.finfo(torch.bfloat16).eps, torch.finfo(torch.float16).eps
RESULT = {
    "fp32": Bound(largest=1e-4),
    MIXED: Bound(largest=4 / LEVELS),
    "fp16": Bound(mean=2 * _FP16),
    "bf16": Bound(mean=2 * _BF16),
}
"""For a VAE's whole result, by precision from the finest. Single values stray far in 16 bits, so the mean decides."""
SAMPLED = {"fp32": Bound(largest=1e-3), "fp16": Bound(rms=0.1), "bf16": Bound(rms=0.25)}
"""For what a sampler adds, as its steps feed each other. About its mean, another picture altogether is at 1.4."""
OPERATION = {
    torch.float32: Bound(largest=1e-4, rms=2e-5),
    torch.float16: Bound(largest=3 * _FP16, rms=1.5 * _FP16),
    torch.bfloat16: Bound(largest=3 * _BF16, rms=1.5 * _BF16),
}
"""For a candidate, by the dtype that it rounds to. The rms shows a small error in every value."""
KERNEL = {
    torch.float32: Bound(largest=1e-5),
    torch.float16: Bound(largest=2 * _FP16),
    torch.bfloat16: Bound(largest=2 * _BF16),
}
"""For what a kernel writes, against its reference."""
STRUCTURE = {
    torch.float32: Bound(largest=1e-3),
    torch.float16: Bound(rms=8 * _FP16),
    torch.bfloat16: Bound(rms=8 * _BF16),
}
"""For the engine against ComfyUI's module on a tiny input, by that module's dtype."""

EXACT, MIXED_BOUND = RESULT["fp32"].largest, RESULT[MIXED].largest
STOCK_BF16 = 6.1e-2
"""The largest error of stock's bf16 decode on the pictures that MIXED_BOUND was set from."""


def in_levels(error: float) -> str:
    """A largest difference in pixels, for an artist."""
    levels = error * LEVELS
    return f"{levels:.0f} levels of {LEVELS}" if levels >= 2 else f"{levels:.2g} of a picture's {LEVELS} levels"


MIXED_WORDS = (
    f"no pixel is off by more than {in_levels(MIXED_BOUND)}, where stock's bf16 is off by up to "
    f"{STOCK_BF16 * LEVELS:.0f}"
)


UPSCALE_PRECISIONS = ("auto", MIXED)
UPSCALE_MIXED_WORDS = "with RealESRGAN_x4plus, the worst pixel was off by 1.1 levels of 255"


def result_bound(precisions: Iterable[str]) -> Bound:
    """For a VAE's result that has been through these precisions: that of the coarsest."""
    return RESULT[max({"fp32", *precisions} & RESULT.keys(), key=list(RESULT).index)]


def bound_for(samplers: Collection[str], vaes: Iterable[str]) -> Bound:
    """For a result that has been through samplers, if any, and VAEs in these precisions."""
    decoded = result_bound(vaes)
    if not samplers:
        return decoded
    coarsest = max({"fp32", *samplers} & DTYPES.keys(), key=list(SAMPLED).index)
    if coarsest != "fp32":
        return SAMPLED[coarsest]
    return decoded._replace(largest=decoded.largest + SAMPLED["fp32"].largest)


def breach_by_fp64(result: Tensor, plain: Tensor, truth: Tensor, bound: Bound) -> str | None:
    """For an input on which plain fp32 is itself beyond the bound, as when a flat picture is encoded.

    A result is right if it is within the bound of the `truth` in fp64, or no further from that than `plain` is.
    """
    error = error_of(result, truth)
    return None if error.largest <= error_of(plain, truth).largest < math.inf else bound.breach(error)


def is_close(result: Tensor, reference: Tensor, rounding: torch.dtype) -> bool:
    """Whether one operation's result differs from its reference by no more than rounding to a dtype explains."""
    return OPERATION.get(rounding, OPERATION[torch.float32]).breach(error_of(result, reference, 0)) is None
