"""A run's calls to its model, and which of them are real when the others are forecast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

SWAMPED = 150
"""A noise-predicting model's error grows with sigma, and near this one it is as large as the picture."""
_ROOT = 0.6
"""A velocity moves as the root of the time since pure noise at first. This much of that goes into the curves' axis."""
_MIDDLES = (0.75, 0.8)
"""The time by which half of the real calls are spent is the model's own middle, within these. Guidance bends the
path early, even where a model's timesteps pass quickly over that part."""
_FIRST, _TAIL = 2 / 3, 0.55
"""The first gap between real steps, and what is left after the last, as shares of the other gaps."""
_LEAN, _MOST_LEAN = 0.04, 1.25
"""The power by which gaps narrow toward the end: its rise with each call after the fifth, and its limit."""
_MOST_REAL = 0.8
"""Where changes bring the real calls to this share, plain steps do as well, so every call is real."""

Denoise = Callable[[Tensor, float], Tensor]
"""From x and its sigma to the picture in it."""


class Call(NamedTuple):
    """One that a sampler makes to its model."""

    sigma: float
    effect: float
    """What a unit of its velocity adds to the run's result, if no other velocity changes."""


@dataclass(frozen=True)
class Schedule:
    """A run's noise levels, and what they mean to its model."""

    sigmas: Sequence[float]
    """Falling. The last is where the run ends."""
    flow: bool
    """Whether alpha is 1 - sigma, as in Flux and WAN. Otherwise it is 1."""
    middle: float
    """The sigma half-way through the model's own timesteps."""
    predicts_noise: bool = False
    spacing_weight: float = 0.0
    """The weight of the sigmas' own spacing in the choice of real calls, beside a weight of 1 for the noise level."""
    calls: Sequence[Call] = ()
    """In order, from `rehearsed`. They go by their index, because two sigmas may be as close as they like."""

    @property
    def steps(self) -> int:
        """How many there are."""
        return len(self.sigmas) - 1

    def rehearsed(self, sample: Callable[[Denoise, Tensor], Tensor]) -> "Schedule":
        """With the calls of a sampler, `sample(denoise, x)`, that is linear in them and makes at most two a step.

        It runs on a row of numbers, `[1, 1, 1, N]`, of which the nth gets a unit of velocity on the nth call.
        """
        sigmas: list[float] = []

        def denoise(x: Tensor, sigma: float) -> Tensor:
            picture = x * self.gain(sigma)
            picture[..., len(sigmas)] -= self.time(sigma)
            sigmas.append(sigma)
            return picture

        effects = sample(denoise, torch.zeros(1, 1, 1, 2 * self.steps, device="cpu")).flatten().tolist()
        return replace(self, calls=list(map(Call, sigmas, effects)))

    def leverage(self, index: int) -> float:
        """What an offset in x of one sigma, from call `index` on, adds to the result.

        It acts as the opposite velocity on each of those calls, and what is left of it at the end is added as it is.
        """
        return self.sigmas[-1] - sum(call.effect for call in self.calls[index:])

    def gain(self, sigma: float) -> float:
        """The picture is `gain * x - time * velocity`."""
        return 1.0 if self.flow else 1 / (1 + sigma)

    def time(self, sigma: float) -> float:
        """From 1 for pure noise to 0."""
        return sigma * self.gain(sigma)

    def axis(self, sigma: float) -> float:
        """Time, stretched so that a velocity is most nearly straight over it."""
        return self.time(sigma) - _ROOT * math.sqrt(max(0.0, 1 - self.time(sigma)))

    def place(self, index: int, total: int) -> float:
        """Of a call, or of the run's end: its time, stretched so that `total` real calls do best evenly spread."""
        sigma = self.calls[index].sigma if index < len(self.calls) else self.sigmas[-1]
        time, middle = min(self.time(sigma), 1.0), min(max(self.time(self.middle), _MIDDLES[0]), _MIDDLES[1])
        # Given calls to spare, a noise-predicting model runs again before its first, swamped output has done much.
        early = 0.1 * min(max((total - 7) / 3, 0), 1) * math.log1p(5 * sigma / SWAMPED) if self.predicts_noise else 0
        level = time * (1 - middle) / (time * (1 - middle) + (1 - time) * middle)
        return level + early + self.spacing_weight * (1 - index / len(self.calls))

    def next_real(self, index: int, left: int, total: int) -> int:
        """The call on which the model runs again after call `index`, with `left` of `total` real ones to spend."""
        count = len(self.calls)
        if left <= 0 or index + 1 >= count:
            return count
        # Nothing corrects the steps after the last real one, so with more calls they lean toward the end.
        lean = min(max(1.0, 1 + _LEAN * (total - 5)), _MOST_LEAN)

        def place(each: int) -> float:
            return math.pow(self.place(each, total), 1 / lean)

        share, tail = _FIRST / lean if index == 0 else 1, _TAIL / lean**3
        goal = place(index) - (place(index) - place(count)) * share / (share + left - 1 + tail)
        latest = max(index + 1, count - left)  # leave a call for each that is left
        return min(range(index + 1, latest + 1), key=lambda call: abs(place(call) - goal))


def allowed_calls(calls: int, speed: float, least: int, extra: int = 0) -> int:
    """How many of a run's `calls` to its model are real, besides the `extra` ones that its changes take."""
    allowed = min(max(math.floor(calls / speed + 1e-6), least), calls)
    return calls if extra and allowed + extra >= _MOST_REAL * calls else allowed
