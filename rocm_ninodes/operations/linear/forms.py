"""The exact forms of a large linear layer, and how they are raced.

On gfx1151, matrix rows that lie a multiple of 2,048 bytes apart collide in the caches, and that is the usual width of
a denoiser. Our kernel staggers its tiles against that. For torch, a copy with a gap after each row gives the same sums.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...hardware import CACHE_BYTES
from ...kernels.ops.linear import TALL, THIN, WIDE
from ...policy import dtype_name
from ...tuning.candidates import Candidate, in_each_library
from ...tuning.tuner import Race
from .fused import FusedLinear, Operands, Order

PLAIN, FUSED = "plain linear", "fused linear"
THIN_FUSED = f"{FUSED}+thin"
COLLISION_BYTES, GAP_BYTES = 2048, 128
LEAST_WEIGHTS = 1 << 20
FEW_ROWS = 64
"""With fewer, a layer's time is that of reading its weight."""
SAMPLE_ROWS = (4096, 2048, 1024)
"""A race takes the largest of these that it can afford. Fewer rows would not show the rate of a large product."""
_RACE_SHARE = 0.6
"""Of its layers' work in a step, that a shape's race may cost."""
_FREE_FLOPS = 4e11
"""A race of a hundredth of a second is always affordable."""
_RUNS_OF_AN_ENTRANT = 5
_ROWS_OF_A_READ = 160
"""Reading a weight takes as long as multiplying it by this many rows."""
FUSED_ORDERS = {
    FUSED: Order(WIDE, 1024),
    f"{FUSED}+tall": Order(TALL, 1024),
    f"{FUSED}+long bands": Order(WIDE, 2048),
    f"{FUSED}+staggered": Order(WIDE, 1024, staggered=True),
    f"{FUSED}+tall, staggered": Order(TALL, 1024, staggered=True),
    THIN_FUSED: Order(THIN, FEW_ROWS),
    f"{THIN_FUSED}, staggered": Order(THIN, FEW_ROWS, staggered=True),
}

Shapes = Mapping[tuple[int, int], int]
"""By a weight's shape, `[outputs, inputs]`: how many calls of a step have it."""
Multiply = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    """The case of every candidate."""

    weight: Tensor
    """As `F.linear` takes it."""
    operands: Operands
    """As our kernel does."""
    dtype: torch.dtype
    rows: int
    fused: FusedLinear
    checkpoint: Callable[[], None] = lambda: None

    @property
    def device(self) -> torch.device:
        """Where it runs."""
        return self.operands.weight.device


def plain(layer: Layer) -> Multiply:
    """`[..., inputs] -> [..., outputs]`, as torch does it."""
    return partial(functional.linear, weight=layer.weight, bias=layer.operands.bias)


def padded_weight(layer: Layer) -> Multiply:
    """The same from a padded copy of the weight, which lasts for this call."""
    outputs, inputs = layer.weight.shape
    copy = layer.weight.new_empty(outputs, inputs + GAP_BYTES // layer.weight.itemsize)[:, :inputs]
    return partial(functional.linear, weight=copy.copy_(layer.weight), bias=layer.operands.bias)


def _no_collision(layer: Layer) -> str | None:
    weight = layer.operands.weight
    collides = weight.shape[1] * weight.itemsize % COLLISION_BYTES == 0
    return None if collides else f"its rows are no multiple of {COLLISION_BYTES} bytes"


def _no_padding(layer: Layer) -> str | None:
    return "a few rows do not pay for the copy" if layer.rows < FEW_ROWS else _no_collision(layer)


Form = Candidate[Callable[[Layer], Multiply]]


def _fused(name: str, order: Order) -> Form:
    def objection(layer: Layer) -> str | None:
        if (order.tile == THIN) != (layer.rows < FEW_ROWS):
            return "its tile is for another number of rows"
        if order.band_rows > max(layer.rows, FUSED_ORDERS[FUSED].band_rows):
            return "the rows are one band"
        reason = _no_collision(layer) if order.staggered else None
        return reason or layer.fused.objection(layer.dtype, layer.operands, order)

    form = Form(name, lambda layer: partial(layer.fused, layer.operands, order), PLAIN, objection, kernel=True)
    return form if name == FUSED else replace(form, tiling_of=FUSED)


CANDIDATES: list[Form] = [
    *in_each_library(Form(PLAIN, plain, PLAIN)),
    *in_each_library(Form("padded weight", padded_weight, PLAIN, _no_padding)),
    *(_fused(name, order) for name, order in FUSED_ORDERS.items()),
]


def scratch_bytes(shapes: Shapes, itemsize: int) -> int:
    """The most that a race takes: two copies of a weight, a few results, and what empties the cache."""
    large = [shape for shape in shapes if math.prod(shape) >= LEAST_WEIGHTS]
    sizes = [2 * outputs * (inputs + GAP_BYTES + SAMPLE_ROWS[0]) * itemsize for outputs, inputs in large]
    return max(sizes) + 2 * CACHE_BYTES if sizes else 0


def sample_sizes(rows: int) -> list[int]:
    """The rows that a race may take, from the best. They are powers of two, so that a race serves many sizes."""
    return [size for size in SAMPLE_ROWS if size <= rows] or [1 << rows.bit_length() - 1]


def is_affordable(size: int, rows: int, weights: int, calls: int, entrants: int) -> bool:
    """Whether a race on `size` rows is cheap, beside the `calls` on `rows` rows that a step makes."""
    cost = entrants * _RUNS_OF_AN_ENTRANT * max(size, _ROWS_OF_A_READ)
    return cost <= max(_RACE_SHARE * calls * max(rows, _ROWS_OF_A_READ), _FREE_FLOPS / (2 * weights))


def race_key(layer: Layer, entrants: list[Form], size: int) -> str:
    """The name of a layer's race on a sample of `size` rows."""
    outputs, inputs = layer.operands.weight.shape
    stored = "" if layer.operands.scale is None else " from fp8"
    key = f"linear {inputs}x{outputs} {dtype_name(layer.dtype)}{stored} on {size} rows, cold"
    return f"{key}, kernels {layer.fused.identity(layer.dtype)}" if any(form.kernel for form in entrants) else key


def race(key: str, layer: Layer, sample: Tensor) -> Race:
    """A real call finds its weight in memory and not in the cache, so the cache is emptied before each run."""

    def prepare(run: Callable[[Layer], Multiply]) -> Callable[[], Tensor]:
        multiply = run(layer)
        return lambda: multiply(sample)[::7]  # a part of the result is checked

    def empty_the_cache() -> None:
        if sample.device.type == "cuda":
            sample.new_zeros(2 * CACHE_BYTES, dtype=torch.uint8)

    # A thin tile takes as long for one row as for sixteen.
    samples = layer.rows / len(sample) if layer.rows >= FEW_ROWS else 1
    return Race(key, prepare, samples, before_each=empty_the_cache)
