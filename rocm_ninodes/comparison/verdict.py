"""The sentences that say which side was faster, and whether the two gave the same."""

from collections.abc import Sequence
from statistics import median
from typing import Literal

from ..accuracy import LEVELS, in_levels
from .judging import Likeness, differs, is_noisy

Subject = Literal["picture", "result"]
"""A result may also be a latent, or a model's weights."""


def verdict(stock: Sequence[float], ours: Sequence[float], likeness: Likeness, subject: Subject) -> str:
    """One sentence, from the seconds of each side's timed runs."""
    if likeness.stock_is_black:
        return "Stock gave a black picture and ROCm did not, so their times do not compare."
    if likeness.fault and not likeness.cause:
        return "The ROCm result differs from stock's by more than rounding explains, so the times do not count."
    if likeness.cause:
        gave = f"a {subject} that differs, because {likeness.cause}"
    elif likeness.largest is None:
        gave = f"a {subject} that cannot be compared"
    else:
        gave = f"the same {subject}, up to {likeness.rounding}" if likeness.largest else f"the very same {subject}"
    return f"{'In one timed run, ' if len(stock) == 1 else ''}ROCm {_speed(stock, ours)}, and gave {gave}."


def _speed(stock: Sequence[float], ours: Sequence[float]) -> str:
    times = f"{median(ours):.2f} s against stock's {median(stock):.2f} s"
    ratio = median(stock) / median(ours)
    if differs(stock, ours):
        return f"was {ratio:.2f} times as fast as stock ({times})" if ratio > 1 else f"was slower than stock ({times})"
    if is_noisy(stock, ours):
        return f"took {times}, in runs that are too noisy to tell which is faster"
    return "took as long as stock"


def difference(likeness: Likeness, subject: Subject) -> str:
    """How far apart the two sides are, and what is wrong with ours if nothing explains that."""
    if likeness.largest is None:
        size = "The difference cannot be measured."
    elif likeness.largest == 0:
        size = f"No {'pixel' if subject == 'picture' else 'value'} differs."
    elif subject == "result":
        size = f"No value is off by more than {100 * likeness.largest:.2g}% of the full range."
    elif likeness.largest * LEVELS < 1:
        size = f"No pixel differs by as much as one of a picture's {LEVELS} levels, which is too little to see."
    else:
        size = f"The largest difference in a pixel is {in_levels(likeness.largest)}."
    return f"{size} The ROCm result {likeness.fault}." if likeness.fault and not likeness.cause else size
