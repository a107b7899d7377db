"""Every kernel against its eager reference, on odd sizes. It runs in a process of its own."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..flags import strict_math
from ..policy import DTYPES
from ..race import agrees
from .grids import grid_of
from .launch import Launch, load, parameters, variants_for
from .reference import reference_of
from .variants import DEPTH, Variant

_HEIGHT, _WIDTH, _CHANNELS, _OUTPUTS, _DEPTH = 11, 13, 48, 80, 64
Draw = Callable[..., dict[str, Tensor]]
"""Takes shapes by argument name, and gives noise in each argument's dtype."""
Calls = Iterator[dict[str, Any]]


def check(variant: Variant, launch: Launch, device: torch.device) -> None:
    """Raise ArithmeticError unless a variant computes what its reference does, and writes nowhere else."""
    generator = torch.Generator().manual_seed(0)

    def draw(**shapes: tuple[int, ...]) -> dict[str, Tensor]:
        return {
            name: torch.randn(shape, generator=generator).to(device, DTYPES[variant.argument_type(name)[1:]])
            for name, shape in shapes.items()
        }

    for named in _CALLS[variant.kernel](variant, draw):
        arguments = [named[name] for name in parameters(variant.kernel)]
        expected = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        reference_of(variant)(*expected)
        launch(grid_of(variant, named), *arguments)
        for result, right in zip(arguments, expected, strict=True):
            if isinstance(result, Tensor) and not agrees(result, right, max(1e-5, 2 * torch.finfo(right.dtype).eps)):
                raise ArithmeticError(f"{variant.name} differs from its reference")


def _frames(draw: Draw, *count: int) -> Calls:
    """Each way of reading a frame, with each padding."""
    for mode in range(3):
        size = (*count, _HEIGHT, _WIDTH)
        tensors = draw(x=(*size, _CHANNELS), factors=size, scales=(_CHANNELS,), shifts=(_CHANNELS,))
        yield {
            **tensors,
            "mode": mode,
            "edge": (mode + 1) % 3,
            "height": _HEIGHT,
            "width": _WIDTH,
            "channels": _CHANNELS,
        }


def _peaks(draw: Draw, *names: str) -> dict[str, Tensor]:
    return {name: value.abs() + 8 for name, value in draw(**dict.fromkeys(names, ())).items()}


def _winograd_input(variant: Variant, draw: Draw) -> Calls:
    shapes = ((0, 5, 3, 7, 0), (6, 8, 6, 8, 32), (0, 8, 6, 8, 0))
    for frame, (origin, span, step, points, gap) in zip(_frames(draw), shapes, strict=True):
        sizes = {"top": origin, "left": origin, "across": 3, "span": span, "step": step, "points": points, "gap": gap}
        yield {**frame, **draw(b=(8, 8), v=(6, points**2 * _CHANNELS + gap)), **sizes}


def _winograd_output(variant: Variant, draw: Draw) -> Calls:
    for origin, points, add in ((0, 7, 0), (6, 8, 1)):
        m, out = (6, points**2 * _OUTPUTS + 32 * add), (_HEIGHT, _WIDTH, _OUTPUTS)
        place = {"height": _HEIGHT, "width": _WIDTH, "channels": _OUTPUTS, "top": origin, "left": origin, "across": 3}
        sizes = {"gain": 1 - add / 4, "add": add, "points": points, "gap": 32 * add}
        yield {**draw(m=m, a=(8, 8), biases=(_OUTPUTS,), out=out), **place, **sizes}


def _matmul(variant: Variant, draw: Draw) -> Calls:
    for rows, groups, taps in ((131, 1, 1), (5, 2, 3)):
        a_row, out_row = groups * _CHANNELS + 16, groups * _OUTPUTS + 16
        tensors = draw(a=(taps, rows, a_row), b=(groups, _OUTPUTS, taps, _CHANNELS), out=(rows, out_row))
        sizes = {"growth": 3.0, "rows": rows, "outputs": _OUTPUTS, "channels": _CHANNELS, "taps": taps}
        steps = {
            "a_row": a_row,
            "a_group": _CHANNELS,
            "a_frame": rows * a_row,
            "out_row": out_row,
            "out_group": _OUTPUTS,
        }
        yield {**tensors, **_peaks(draw, "a_peak", "b_peak"), **sizes, **steps}


def _statistics(variant: Variant, draw: Draw) -> Calls:
    sizes, terms = {"pixels": 143, "channels": 96, "size": 70, "parts": 3}, ("gains", "biases", "scales", "shifts")
    found = draw(found=(3, 96, 3))["found"].abs()
    others = draw(x=(143, 96)) if variant.kernel == "moments" else draw(**dict.fromkeys(terms, (96,)), peak=())
    yield {"found": found, **others, **sizes, "epsilon": 0.01}


def _stage(variant: Variant, draw: Draw) -> Calls:
    for frame, (origin, groups, columns) in zip(_frames(draw, 2), ((-1, 14, 15), (5, 3, 9), (-1, 33, 5)), strict=True):
        staged = (2, groups * (4 if variant.constants["PAIRED"] else 1), columns, _DEPTH)
        sizes = {"growth": 9.0, "top": origin, "left": origin, "groups": groups, "columns": columns, "depth": _DEPTH}
        yield {**frame, **draw(staged=staged), **_peaks(draw, "peak"), **sizes}


def _pack_filters(variant: Variant, draw: Draw) -> Calls:
    tensors = draw(weight=(40, _CHANNELS, 2, 9), matrix=(6, 9), packed=(2, 2, 3, _DEPTH // DEPTH, 64, DEPTH))
    sizes = {"outputs": 40, "channels": _CHANNELS, "taps": 2, "passes": 2, "positions": 3, "width": 64, "depth": _DEPTH}
    yield {**tensors, **_peaks(draw, "peak"), **sizes}


def _staged_conv(variant: Variant, draw: Draw) -> Calls:
    paired, block = variant.constants["PAIRED"], variant.constants["OUTPUTS"]
    width = -(-_OUTPUTS // block) * block
    for taps, zoom, stride, rows, across in ((2, 0, 1, 5, 3), (1, 0, 1, 4, 17), (1, 1, 1, 3, 4), (1, 0, 2, 3, 4)):
        if paired and (zoom or stride > 1):
            continue
        lines, columns = 4 * rows if paired else stride * rows + 2, stride * across + 2
        passes, positions = (4, 3) if paired else (4, 4) if zoom else (1, 9)
        height, breadth = 1 + (rows << zoom + paired), 3 + (across << zoom)  # a last pair reaches past the edge
        tensors = draw(
            staged=(2 * taps - 1, lines, columns, _DEPTH),
            filters=(passes, taps, positions, _DEPTH // DEPTH, width, DEPTH),
            biases=(_OUTPUTS,),
            out=(taps, height, breadth, _OUTPUTS),
        )
        peaks = {name: 100 * value for name, value in _peaks(draw, "peak", "filter_peak").items()}
        source = {"growth": 3.0, "taps": taps, "lines": lines, "columns": columns, "depth": _DEPTH, "width": width}
        target = {"height": height, "breadth": breadth, "outputs": _OUTPUTS, "top": paired + 1, "left": 2}
        sizes = {"add": taps - 1, "zoom": zoom, "stride": stride, "rows": rows, "across": across}
        yield {**tensors, **peaks, **source, **target, **sizes}


def _implicit_conv(variant: Variant, draw: Draw) -> Calls:
    for frame in _frames(draw):
        tensors = draw(filters=(3, 3, _CHANNELS, _OUTPUTS), biases=(_OUTPUTS,), out=(_HEIGHT, _WIDTH, _OUTPUTS))
        sizes = {"outputs": _OUTPUTS, "top": 0, "left": 1, "rows": _HEIGHT, "columns": _WIDTH - 1, "zoom": 0}
        yield {**frame, **tensors, **sizes, "gain": 0.5, "add": 1}


_CALLS: dict[str, Callable[[Variant, Draw], Calls]] = {
    "winograd_input": _winograd_input,
    "winograd_output": _winograd_output,
    "matmul": _matmul,
    "moments": _statistics,
    "norm_terms": _statistics,
    "stage": _stage,
    "pack_filters": _pack_filters,
    "staged_conv": _staged_conv,
    "implicit_conv": _implicit_conv,
}


def main() -> None:
    """`TARGET DEVICE PRECISION`"""
    target, name, precision = sys.argv[1:]
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    torch.backends.cudnn.enabled = False  # MIOpen can take minutes over a first convolution
    with strict_math():
        for variant, launch in load(variants_for(precision), target).items():
            check(variant, launch, device)
