"""Running a denoiser on a few steps of a schedule, and forecasting its output on the others.

Every model is seen as a flow: with x = alpha * picture + sigma * noise, its *time* is sigma / (alpha + sigma), and its
*velocity* is noise - picture, which changes slowly. Between real steps the last two velocities are extended in a line.
A real step then shows what the forecasts should have been, on the parabola through three, and what they did wrong to
x is put right before the run goes on. docs/forecasting.md has the measured errors.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

LEAST_CALLS = 3
"""With fewer, a forecast is no better than asking for fewer steps."""
_DAMPING = 0.9
"""Of a line's slope, which overshoots."""
_ROOT = 0.6
"""A velocity moves as the root of the time since pure noise at first. This much of that goes into the curves' axis."""
_ENDS = 2 / 3
"""The first gap between real steps, and what is left after the last, as shares of the other gaps."""
_LEAN, _MOST_LEAN = 0.04, 1.4
"""The power by which gaps narrow toward the end: its rise with each call after the fifth, and its limit."""
_SWAMPED = 150
"""A noise-predicting model's error grows with sigma, and near this one it is as large as the picture."""
_SAME_SIGMA = 1.0005
"""Some samplers take a sigma through other units and back."""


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
    calls_per_step: int = 1

    @property
    def steps(self) -> int:
        """How many there are."""
        return len(self.sigmas) - 1

    def gain(self, sigma: float) -> float:
        """The picture is `gain * x - time * velocity`."""
        return 1.0 if self.flow else 1 / (1 + sigma)

    def time(self, sigma: float) -> float:
        """From 1 for pure noise to 0."""
        return sigma * self.gain(sigma)

    def axis(self, sigma: float) -> float:
        """Time, stretched so that a velocity is most nearly straight over it."""
        return self.time(sigma) - _ROOT * math.sqrt(max(0.0, 1 - self.time(sigma)))

    def place(self, sigma: float, calls: int) -> float:
        """Time, stretched so that this many real steps do best evenly spread over it."""
        time, middle = min(self.time(sigma), 1.0), min(max(self.time(self.middle), 0.5), 0.9)
        # Given calls to spare, a noise-predicting model runs again before its first, swamped output has done much.
        early = 0.1 * min(max((calls - 7) / 3, 0), 1) * math.log1p(5 * sigma / _SWAMPED) if self.predicts_noise else 0
        return time * (1 - middle) / (time * (1 - middle) + (1 - time) * middle) + early

    def next_real(self, sigma: float, calls: int, total: int, changes: Collection[int]) -> float:
        """The sigma from which the model runs again after `sigma`, with `calls` of `total` left.

        The steps in `changes` must run.
        """
        first = next((step for step, level in enumerate(self.sigmas) if level * _SAME_SIGMA < sigma), self.steps)
        forced = [step for step in changes if step >= first]
        step = limit = min(forced, default=self.steps)
        if calls > len(forced):
            # Nothing corrects the steps after the last real one, so with more calls they lean toward the end.
            lean = min(max(1.0, 1 + _LEAN * (total - 5)), _MOST_LEAN)
            here, end = (self.place(each, total) ** (1 / lean) for each in (sigma, self.sigmas[-1]))
            share, tail = _ENDS / lean if sigma * _SAME_SIGMA > self.sigmas[0] else 1, _ENDS / lean**3
            goal = (here - (here - end) * share / (share + calls - 1 + tail)) ** lean
            long = 2 * goal > self.place(sigma, total) + self.place(self.sigmas[first], total)
            if self.calls_per_step > 1 and (long or calls > self.steps - first):
                return sigma  # the step's other call is real too
            latest = max(first, min(limit, self.steps - calls))  # leave a step for each call
            step = min(range(first, latest + 1), key=lambda step: abs(self.place(self.sigmas[step], total) - goal))
        return self.sigmas[step] if step < self.steps else -1.0


def allowed_calls(steps: int, calls: int, speed: float) -> int:
    """How many of a run's `calls` to its model are real."""
    wanted = max(math.floor(calls / speed + 1e-6), LEAST_CALLS)
    return calls if steps <= LEAST_CALLS else min(wanted, calls)


class Forecaster:
    """For one run. It keeps three latents: two velocities, and what the sampler's x is still off by."""

    def __init__(
        self,
        schedule: Schedule,
        calls: int,
        changes: Collection[int] = (),
        parts: Sequence[int] = (),
        mask: Tensor | None = None,
    ) -> None:
        """`parts` are the sizes of the latents that are packed along the last axis. `mask` is where x may change."""
        self._schedule, self._calls, self._changes, self._parts = schedule, calls, changes, list(parts)
        self._mask = 1.0 if mask is None else mask
        self._known: list[tuple[float, Tensor]] = []
        self._drift: Tensor | None = None
        """In units of sigma, because a sampler shrinks any offset in x as it shrinks the noise."""
        self._last = self._due = math.inf
        self._misses: list[Tensor] = []
        self.real = self.forecast = 0

    def denoise(self, x: Tensor, sigma: float, model: Callable[[Tensor], Tensor], changed: bool = False) -> Tensor:
        """The picture that the model sees in `x`, or a forecast of it. `changed` says that it has become another."""
        schedule = self._schedule
        if self._drift is not None:
            x = torch.add(x, self._drift * self._mask, alpha=sigma)
        gain, time, axis = schedule.gain(sigma), schedule.time(sigma), schedule.axis(sigma)
        expected = _sum([gain, *(-time * each for each in self._line(axis))], [x, *self._velocities])
        if not changed and sigma > self._due * _SAME_SIGMA:
            self.forecast += 1
            return expected

        picture, self.real = model(x), self.real + 1
        swamped = _SWAMPED * min(max(self._calls / 5, 1), 1.5)  # the sooner the next real step, the less it matters
        trust = 1 / (1 + (sigma / swamped) ** 2) if schedule.predicts_noise else 1.0
        velocity = _sum([gain / time, -trust / time], [x, picture])
        if changed:  # the trend goes on from the new level
            jump = (expected - picture) / time
            self._known = [(then, each + jump) for then, each in self._known]
        elif self._known and (error := self._hindsight(sigma, velocity)) is not None:
            self._misses.append(self._miss(expected, picture))
            error *= self._mask
            self._drift = error / sigma if self._drift is None else self._drift.add_(error, alpha=1 / sigma)
            picture = torch.add(picture, error * self._mask, alpha=gain)
        earlier = self._known if sigma * _SAME_SIGMA < self._last else self._known[:-1]
        self._known, self._last = [*earlier[-1:], (axis, velocity)], sigma
        self._due = schedule.next_real(sigma, self._calls - self.real, self._calls, self._changes)
        return picture

    def remainder(self) -> Tensor | None:
        """What the sampler's last x is off by, in a run that ends with noise left."""
        end = self._schedule.sigmas[-1]
        return self._drift * end if self._drift is not None and end else None

    def miss(self) -> float | None:
        """How far forecasts were from the real steps that followed, as a share of those, in the worst part."""
        return float(torch.stack(self._misses).mean(0).max()) if self._misses else None

    @property
    def _velocities(self) -> list[Tensor]:
        return [velocity for _, velocity in self._known]

    def _line(self, axis: float) -> list[float]:
        """The weights of the known velocities in a forecast."""
        if len(self._known) < 2:
            return [1.0] * len(self._known)
        (older, _), (newer, _) = self._known
        slope = _DAMPING * (axis - newer) / (newer - older)
        return [-slope, 1 + slope]

    def _hindsight(self, sigma: float, velocity: Tensor) -> Tensor | None:
        """What to add to x, had the steps since the last real one followed the curve that `velocity` completes."""
        schedule, weights = self._schedule, None
        points = [*(then for then, _ in self._known), schedule.axis(sigma)]
        for level, after in zip(schedule.sigmas, schedule.sigmas[1:], strict=False):
            if sigma * _SAME_SIGMA < level < self._last / _SAME_SIGMA:
                time, axis, taken = schedule.time(level), schedule.axis(level), 1 - after / level
                curve = [math.prod((axis - b) / (a - b) for b in points if b != a) for a in points]
                kept = 1 - taken + taken * schedule.gain(level)
                parts = zip(weights or [0.0] * len(points), curve, [*self._line(axis), 0.0], strict=True)
                weights = [kept * so_far - taken * time * (right - used) for so_far, right, used in parts]
        return _sum(weights, [*self._velocities, velocity]) if weights else None

    def _miss(self, expected: Tensor, picture: Tensor) -> Tensor:
        pair = ((each * self._mask).split(self._parts or each.shape[-1], -1) for each in (expected - picture, picture))
        return torch.stack([error.norm() / size.norm().clamp_min(1e-12) for error, size in zip(*pair, strict=True)])


def _sum(weights: Sequence[float], tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0] * weights[0]
    for weight, tensor in zip(weights[1:], tensors[1:], strict=True):
        total.add_(tensor, alpha=weight)
    return total
