"""How many programs a launch needs. It follows from the variant and the arguments."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .variants import Variant

Grid = tuple[int, int, int]


def _over(count: int, each: int) -> int:
    return -(-count // each)


_GRIDS: dict[str, Callable[[Any], Grid]] = {
    "winograd_input": lambda k: (len(k.v), _over(k.channels, k.BLOCK), 1),
    "winograd_output": lambda k: (len(k.m), _over(k.channels, k.BLOCK), 1),
    "matmul": lambda k: (_over(k.rows, k.ROWS) * _over(k.outputs, k.OUTPUTS), len(k.b), 1),
    "moments": lambda k: (_over(k.channels, k.BLOCK), k.parts, 1),
    "norm_terms": lambda k: (1, 1, 1),
    "stage": lambda k: (_over(k.columns, k.PIXELS) * (k.depth // k.DEPTH), _over(k.groups, k.STRIP), len(k.x)),
    "pack_filters": lambda k: (k.width // k.OUTPUTS, k.depth // k.DEPTH, k.taps),
    "staged_conv": lambda k: (_over(k.rows * k.across, k.PIXELS) * (k.width // k.OUTPUTS), 4**k.zoom, len(k.out)),
    "implicit_conv": lambda k: (_over(k.rows * k.columns, k.PIXELS), _over(k.outputs, k.OUTPUTS), 1),
}


def grid_of(variant: Variant, arguments: dict[str, Any]) -> Grid:
    """For a launch with these named arguments."""
    return _GRIDS[variant.kernel](SimpleNamespace(**arguments, **variant.constants))
