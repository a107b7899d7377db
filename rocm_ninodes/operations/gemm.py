"""The candidates for a large matrix product. `products.py` gives the signature that they share."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..device import halves
from ..device.halves import FindPeak, Peak, peak_of, unit_of
from ..kernels.operation import ALIGNMENT
from ..policy import MIXED
from ..tuning.candidates import Candidate, in_each_library, in_each_tiling
from . import products
from .context import Context
from .cpu.onednn import has_onednn, onednn
from .cpu.rounding import rounding
from .objections import no_kernels, no_matrix_units, other_precision
from .products import Backend, Product
from .samples import NARROW_CHANNELS, NARROW_EDGE, Sample, choose, noise, sample_edge

_LARGEST_SAMPLE = 2048


class Shape(NamedTuple):
    """Of a product's weights."""

    groups: int = 1
    outputs: int = 256
    inputs: int = 256
    taps: int = 1


def in_halves(split: bool, context: Context, weights: Tensor) -> Product:
    """Torch's 16-bit GEMM with fp32 sums."""
    weight_unit = unit_of(peak_of(weights))
    matrices = halves.operand(weights.movedim(3, 0), weight_unit, split=split, right=True)

    def product(values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor:
        unit = unit_of(peak() if peak else peak_of(values))
        rows, result = halves.operand(values, unit, split=split), out.flatten(0, 1).transpose(0, 1)
        unit = unit * weight_unit
        for tap, matrix in enumerate(matrices):
            part = halves.product(rows[tap : tap + len(out)].flatten(0, 1).transpose(0, 1), matrix)
            if tap:
                result.addcmul_(part, unit)
            else:
                torch.mul(part, unit, out=result)
        return out

    return product


def in_kernel(precision: str, rank: int, context: Context, weights: Tensor) -> Product:
    """Our own GEMM, which takes the halves as it reads, so that they never reach memory."""
    assert context.kernels
    _, outputs, channels, taps = weights.shape
    b, run = weights.transpose(2, 3).contiguous(), context.kernels.run
    variant = context.kernels.ranked("matmul", precision, outputs)[rank]
    fixed = {"b": b, "b_peak": peak_of(b).value, "outputs": outputs, "channels": channels, "taps": taps}

    def product(values: Tensor, out: Tensor, peak: FindPeak | None = None) -> Tensor:
        a, result = values.flatten(0, 1), out.flatten(0, 1)
        steps = {"a_row": a.stride(0), "a_group": channels, "a_frame": values.shape[1] * a.stride(0)}
        steps |= {"out_row": result.stride(0), "out_group": outputs}
        bound, growth = peak() if peak else peak_of(values)
        run(variant, a=a, a_peak=bound, growth=growth, out=result, rows=len(result), **steps, **fixed)
        return out

    return product


def _no_kernel(precision: str, rank: int, context: Context, shape: Shape) -> str | None:
    if shape.inputs % ALIGNMENT or shape.outputs % ALIGNMENT:
        return f"its sizes are not multiples of {ALIGNMENT}"
    return other_precision(context, mixed=precision == MIXED) or no_kernels(context, precision, "matmul", rank=rank)


def _no_onednn(context: Context, shape: Shape) -> str | None:
    return None if has_onednn(context.device, context.dtype) else "it needs oneDNN and fp32"


def _no_units(mixed: bool, context: Context, shape: Shape) -> str | None:
    return no_matrix_units(context, mixed=mixed)


Maker = Callable[[Context, Tensor], Product]


def _fused(name: str, precision: str, rank: int) -> Candidate[Maker]:
    run, objection = partial(in_kernel, precision, rank), partial(_no_kernel, precision, rank)
    return Candidate(name, run, "blas", objection, coarse=precision == MIXED, kernel=True)


CANDIDATES: list[Candidate[Maker]] = [
    *in_each_library(Candidate[Maker]("blas", lambda context, weights: products.blas(weights), "blas")),
    Candidate("onednn", lambda context, weights: onednn(weights), "blas", _no_onednn),
    *in_each_library(Candidate[Maker]("split", partial(in_halves, True), "blas", partial(_no_units, False))),
    *in_each_library(
        Candidate[Maker]("half", partial(in_halves, False), "blas", partial(_no_units, True), coarse=True)
    ),
    *in_each_tiling(2, partial(_fused, "fused-split", "fp32")),
    _fused("fused-half", MIXED, 0),
]


def choose_backend(context: Context, pixels: int, shape: Shape | None = None, pixels_per_row: int = 1) -> Backend:
    """The fastest way to multiply the rows that `pixels` make by weights of a shape.

    Grouped weights are Winograd's, which magnifies rounding, so their operands are never rounded to fp16.
    """
    shape, exact = shape or Shape(), bool(shape and shape.groups > 1)
    own = _sample(context, shape, _LARGEST_SAMPLE, pixels_per_row)
    narrow = _sample(context, shape, NARROW_CHANNELS, pixels_per_row, NARROW_EDGE) if context.on_gpu else None
    field = [candidate for candidate in CANDIDATES if not (exact and candidate.coarse)]
    wanted = context.product or (None if context.algorithm is None or context.kernels else "blas")
    winner = choose(context, field, (context, shape), pixels, own, narrow, wanted)
    context.tally.products[winner.label] += 1
    backend = partial(winner.run, context)
    return partial(rounding, backend) if context.rounds and not exact else backend


def _sample(context: Context, whole: Shape, channels: int, pixels_per_row: int, most_edge: int = 192) -> Sample:
    """Of a product with at most `channels` inputs and outputs. One race serves a CPU."""
    shape, layer = Shape(), "matmul"
    if context.device.type != "cpu":
        shape = whole._replace(outputs=min(whole.outputs, channels), inputs=min(whole.inputs, channels))
        layer = f"matmul {'x'.join(map(str, shape))}"
    edge = sample_edge(context, max(shape.inputs, shape.outputs), most_edge)
    rows = edge**2 // pixels_per_row

    def prepare(run: Maker) -> Callable[[], Tensor]:
        product = run(context, noise(context, (*shape[:2], shape.taps, shape.inputs)).transpose(2, 3))
        values = noise(context, (shape.taps, rows, shape.groups, shape.inputs))
        return lambda: product(values, context.buffers.get("ping", (1, rows, shape.groups, shape.outputs)))

    return Sample(layer, prepare, edge, 2 * rows * math.prod(shape))


def bound(value: float, like: Tensor) -> Peak:
    """A peak that is known beforehand."""
    return Peak(torch.full((), value, dtype=torch.float32, device=like.device))
