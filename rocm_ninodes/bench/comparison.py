"""The result of Compare with stock, for an artist. Times and pictures are judged as `bench` judges them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from ..accuracy import LEVELS, in_levels
from ..log import size_text
from ..text import table
from .results import differs, is_noisy

FORMAT = 1
HEADER = ("Stage", "Stock time", "ROCm time", "Stock memory", "ROCm memory")
_LEAST_SECONDS = 0.05
"""A node that is quicker than this on both sides gets no row, unless it samples or takes a VAE."""


@dataclass(frozen=True)
class Cost:
    """Of one node on one side, in each timed run."""

    seconds: Sequence[float]
    peak_bytes: Sequence[int]


@dataclass(frozen=True)
class Measured:
    """A node that ran in every timed run of both sides."""

    title: str
    kind: str
    is_stage: bool
    stock: Cost
    ours: Cost


@dataclass(frozen=True)
class Likeness:
    """Of our pictures to stock's, in the worst run."""

    largest: float | None = 0.0
    """As a share of black to white. None if the two cannot be compared."""
    psnr: float | None = None
    fault: str | None = None
    """How ours is beyond the bound for their precisions, or no picture at all."""
    cause: str = ""
    """What is known to move a picture beyond that bound, as a phrase."""
    stock_is_black: bool = False
    """And ours is not."""
    rounding: str = "rounding"
    """What the bound allows for."""


def result(nodes: Sequence[Measured], likeness: Likeness, facts: Sequence[str]) -> dict[str, Any]:
    """Its "rows" name nodes by their titles. Its "text" names them by type, and so holds nothing of the user's."""
    totals = [
        [sum(run) for run in zip(*(getattr(node, side).seconds for node in nodes), strict=True)]
        for side in ("stock", "ours")
    ]
    shown = [node for node in nodes if node.is_stage or max(*node.stock.seconds, *node.ours.seconds) >= _LEAST_SECONDS]
    cells = [_cells(node.stock, node.ours) for node in shown]
    total = ["All timed nodes", *(f"{median(total):.2f} s" for total in totals), "", ""]
    verdict = _verdict(totals[0], totals[1], likeness)
    difference = _difference(likeness)
    count = len(totals[0])
    method = (
        f"Each side ran once to warm up, and then {'once' if count == 1 else f'{count} times'} for "
        f"{'these figures' if count == 1 else 'these medians'}. Nodes that ComfyUI had kept, such as loaders and "
        "prompts, are not counted. Memory is the most that a stage added."
    )
    if likeness.largest and likeness.psnr is not None:
        facts = [f"Largest difference: {likeness.largest:.2g} of black to white. PSNR: {likeness.psnr:.0f} dB.", *facts]
    by_kind = table(HEADER, [*([node.kind, *row] for node, row in zip(shown, cells, strict=True)), total])
    return {
        "format": FORMAT,
        "verdict": verdict,
        "difference": difference,
        "method": method,
        "header": HEADER,
        "rows": [*([node.title, *row] for node, row in zip(shown, cells, strict=True)), total],
        "text": "\n".join(["ROCm Ninodes: compare with stock", verdict, difference, "", by_kind, "", method, *facts]),
    }


def _cells(stock: Cost, ours: Cost) -> list[str]:
    times = [f"{median(cost.seconds):.2f} s" for cost in (stock, ours)]
    return [*times, *(size_text(median(cost.peak_bytes)) for cost in (stock, ours))]


def _verdict(stock: Sequence[float], ours: Sequence[float], likeness: Likeness) -> str:
    if likeness.stock_is_black:
        return "Stock gave a black picture and ROCm did not, so their times do not compare."
    if likeness.fault and not likeness.cause:
        return "The ROCm result differs from stock's by more than rounding explains, so the times do not count."
    before, after = median(stock), median(ours)
    times = f"{after:.2f} s against stock's {before:.2f} s"
    if differs(stock, ours):
        speed = f"was {before / after:.2f} times as fast as stock" if after < before else "was slower than stock"
        speed += f" ({times})"
    elif is_noisy(stock, ours):
        speed = f"took {times}, in runs that are too noisy to tell which is faster"
    else:
        speed = "took as long as stock"
    picture = "the very same picture" if likeness.largest == 0 else f"the same picture, up to {likeness.rounding}"
    if likeness.fault:
        picture = f"a picture that differs, because {likeness.cause}"
    return f"{'In one timed run, ' if len(stock) == 1 else ''}ROCm {speed}, and gave {picture}."


def _difference(likeness: Likeness) -> str:
    fault = f" The ROCm result {likeness.fault}." if likeness.fault and not likeness.cause else ""
    if likeness.largest is None:
        return f"The difference cannot be measured.{fault}"
    if likeness.largest == 0:
        return f"No pixel differs.{fault}"
    if likeness.largest * LEVELS < 1:
        return f"No pixel differs by as much as one of a picture's {LEVELS} levels, which is too little to see.{fault}"
    return f"The largest difference in a pixel is {in_levels(likeness.largest)}.{fault}"
