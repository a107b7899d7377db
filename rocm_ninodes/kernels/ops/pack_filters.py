"""Filters in 16 bits, in the order in which `staged_conv` uses them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional

from ..operation import (
    Calls,
    Draw,
    Floats,
    Grid,
    Int,
    Operands,
    Operation,
    Setting,
    Stored,
    Variant,
    Work,
    constexpr,
    source,
)
from ..pieces import (
    DEPTH,
    SIXTEEN_BITS,
    TRIAL_CHANNELS,
    TRIAL_DEPTH,
    peaks,
    unit_for,
    units,
)

if TYPE_CHECKING:
    import triton.language as tl


@source
def pack_filters(
    weight: Stored,
    matrix: Floats,
    peak: Floats,
    packed: Operands,
    outputs: Int,
    channels: Int,
    taps: Int,
    passes: Int,
    positions: Int,
    width: Int,
    depth: Int,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One program takes OUTPUTS by DEPTH filters of one tap."""
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    within, part, tap = tl.arange(0, DEPTH), tl.program_id(1), tl.program_id(2)
    channel = part * DEPTH + within
    real = (output < outputs)[:, None] & (channel < channels)[None, :]
    source = weight + ((output[:, None] * channels + channel[None, :]) * taps + tap) * 9
    inverse = 1.0
    if weight.dtype.element_ty == tl.float32:
        _, inverse = units(peak, 1.0)

    for row in range(passes * positions):
        total = tl.zeros((OUTPUTS, DEPTH), tl.float32)
        for index in tl.static_range(9):
            total += tl.load(source + index, real, 0.0).to(tl.float32) * tl.load(matrix + row * 9 + index)
        step = ((row // positions * taps + tap) * positions + row % positions) * (depth // DEPTH) + part
        target = packed + (step * width + output[:, None]) * DEPTH + within[None, :]
        tl.store(target, (total * inverse).to(packed.dtype.element_ty))


def reference(
    weight: Tensor,
    matrix: Tensor,
    peak: Tensor,
    packed: Tensor,
    outputs: int,
    channels: int,
    taps: int,
    passes: int,
    positions: int,
    width: int,
    depth: int,
    **others: object,
) -> None:
    """`[K, C, taps, 9]` times `matrix`, `[passes * positions, 9]`, padded with zeros to `width` by `depth`.

    `packed` is `[passes, taps, positions, depth / DEPTH, width, DEPTH]`, which is the order of its use.
    """
    mapped = weight.reshape(outputs, channels, taps, 9).float() @ matrix.T / unit_for(weight, peak)
    mapped = functional.pad(mapped, (0, 0, 0, 0, 0, depth - channels, 0, width - outputs))
    packed.copy_(mapped.view(width, -1, DEPTH, taps, passes, positions).permute(4, 3, 5, 1, 0, 2))


def trials(variant: Variant, draw: Draw) -> Calls:
    """Sizes that need padding both ways."""
    tensors = draw(weight=(40, TRIAL_CHANNELS, 2, 9), matrix=(6, 9), packed=(2, 2, 3, TRIAL_DEPTH // DEPTH, 64, DEPTH))
    sizes = {
        "outputs": 40,
        "channels": TRIAL_CHANNELS,
        "taps": 2,
        "passes": 2,
        "positions": 3,
        "width": 64,
        "depth": TRIAL_DEPTH,
    }
    yield {**tensors, **peaks(draw, "peak"), **sizes}


def _grid(k: Any) -> Grid:
    return k.width // k.OUTPUTS, k.depth // k.DEPTH, k.taps


def _work(k: Any) -> Work:
    return Work(k.weight.nbytes + k.packed.nbytes, 18 * k.packed.numel())


_SETTINGS = [Setting(dtype, (32, DEPTH), 8) for dtype, paired in SIXTEEN_BITS if not paired]
OPERATION = Operation(pack_filters, reference, _SETTINGS, _grid, _work, trials)
