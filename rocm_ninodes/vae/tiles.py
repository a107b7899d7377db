"""The last resort: overlapping tiles, each computed exactly and by itself, and blended. Time is never cut."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ..errors import BudgetError, NinodesError
from ..log import size_text
from ..policy import Policy
from .plan import Job, Plan, fitting_plan

TILES = (1024, 768, 512, 384, 256, 192, 128, 64)
"""In pixels. Neighbours share a quarter of that."""


def tile_plan(job: Job, policy: Policy, whole: Plan, scale: int) -> tuple[int, Plan]:
    """The largest tile that fits, and the plan for one. `scale` is the pixels along a latent pixel.

    Raises BudgetError, with the sizes, if none does.
    """
    room, (_, frames, height, width, channels) = policy.room(whole.output_bytes), job.shape
    left = replace(policy, budget=room, output_budget=policy.output_budget - whole.output_bytes)
    failure = BudgetError("the picture is too small to cut into tiles")
    for tile in (tile for tile in TILES if tile >= 4 * scale and tile % scale == 0):
        edge = tile // scale if job.network.endswith("decode") else tile
        if edge < max(height, width):
            try:
                return tile, fitting_plan(
                    replace(job, shape=(1, frames, min(edge, height), min(edge, width), channels)), left
                )
            except NinodesError as error:  # also if the tile's own result does not fit
                failure = BudgetError(
                    f"even in tiles of {tile} pixels {error} beside the {size_text(whole.output_bytes)} result"
                )
    raise failure


def blend(output: Tensor, x: Tensor, tile: Plan, run: Callable[[Tensor, float, float], Tensor]) -> Tensor:
    """Fill `output` from tiles of `x`, both `[B, T, H, W, C]`. `run` gets a tile, the work before it and its share."""
    rows, columns = (_spans(x.shape[axis], tile.job.shape[axis], tile.output_shape[axis], output) for axis in (2, 3))
    places = list(product(range(len(x)), rows, columns))
    output.zero_()
    for index, (item, (down, top, tall), (across, left, wide)) in enumerate(places):
        result = run(x[item : item + 1, :, down, across], index / len(places), 1 / len(places))
        output[item : item + 1, :, top, left].addcmul_(result, tall[:, None, None] * wide[:, None])
    return output


def _spans(length: int, size: int, made: int, like: Tensor) -> list[tuple[slice, slice, Tensor]]:
    """Along one axis, each tile's input, its output, and its weights, which sum to 1 over the tiles."""
    cells = math.gcd(size, made)  # latent pixels
    total = length * cells // size
    count = 1 + math.ceil((total - cells) / (cells - cells // 4))
    starts = [index * (total - cells) // max(1, count - 1) for index in range(count)]
    ramp = torch.arange(1, made + 1, dtype=torch.float32)
    ramp, sums = torch.minimum(ramp, ramp.flip(0)).clamp_max(made / 4), torch.zeros(total * made // cells)
    spans = [tuple(slice(start * n // cells, (start + cells) * n // cells) for n in (size, made)) for start in starts]
    for _, target in spans:
        sums[target] += ramp
    return [(source, target, (ramp / sums[target]).to(like)) for source, target in spans]
