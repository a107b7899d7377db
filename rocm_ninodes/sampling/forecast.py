"""Running a denoiser on a few steps of a schedule, and forecasting its output on the others.

Every model is seen as a flow: with x = alpha * picture + sigma * noise, its *time* is sigma / (alpha + sigma), and its
*velocity* is noise - picture, which changes slowly. Between real steps the last velocities are extended in a line,
bent a little where real steps are many. A real step then shows what the forecasts should have been, on the curve
through it and them, and what they did wrong to x is put right before the run goes on. docs/forecasting.md has the
measured errors.
"""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from .schedule import SWAMPED, Schedule

_DAMPING = 0.9
"""Of a line's slope, which overshoots."""
_MOST_BEND = 0.4
"""How far a forecast leaves the line for the parabola, from 10 real calls on. With 5 or fewer it does not."""
_MOST_WEIGHT = 9.0
"""For the sizes of a curve's weights, added up. Points that lie close would magnify the model's rounding."""

Model = Callable[[Tensor], Tensor]
"""From x to the picture in it, at the sigma of the call in hand."""


class Forecaster:
    """For one run. It keeps at most four latents: three velocities, and what the sampler's x is still off by."""

    def __init__(
        self,
        schedule: Schedule,
        calls: int,
        changes: Collection[int] = (),
        parts: Sequence[int] = (),
        mask: Tensor | None = None,
        per_change: int = 0,
    ) -> None:
        """`calls` are to be real. At those in `changes` the model may become another, so the one before each is too.

        A call at which it does change is real as well, and earns the run `per_change` more.
        `parts` are the sizes of the latents that are packed along the last axis. `mask` is where x may change.
        """
        self._schedule, self._calls, self._changes, self._parts = schedule, calls, changes, list(parts)
        self._mask, self._per_change = 1.0 if mask is None else mask, per_change
        self._bend = _MOST_BEND * min(max((calls - 5) / 5, 0), 1)
        self._known: list[tuple[float, Tensor]] = []
        self._drift: Tensor | None = None
        """In units of sigma, because a sampler shrinks any offset in x as it shrinks the noise."""
        self._last, self._due, self._left = -1, 0, calls + sum(map(self._early, changes))
        self._misses: list[Tensor] = []
        self.repeats = 0
        """The calls on which the model has run twice."""
        self.stopped = False
        """Once this is set, even by `model` as it answers, every call is left to the model and nothing is learned."""

    def denoise(self, x: Tensor, index: int, model: Model, former: Model | None = None) -> Tensor:
        """The picture that the model sees in `x` on call `index`, or a forecast of it.

        If the model has become another since the call before, `former` answers as it did then.
        """
        changed, sigma = former is not None, self._schedule.calls[index].sigma
        # Only the model as it was can show what the forecasts before a change have missed. So the call before one
        # that is foreseen is real, and one that comes after a forecast is asked both ways.
        if former is not None and index > self._last + 1 and not self.stopped:
            self.repeats += 1
            self._ask(x, index, former, False)
        if index < self._due and not (self.stopped or changed or index + 1 in self._changes):
            return self._expected(self._corrected(x, sigma), sigma)
        if changed:
            self._left += self._per_change - self._early(index)
        elif index >= self._due:
            self._left -= 1
        picture = self._ask(x, index, model, changed)
        self._due = self._schedule.next_real(index, self._left, self._calls)
        return picture

    def remainder(self) -> Tensor | None:
        """What the sampler's last x is off by, in a run that ends with noise left."""
        end = self._schedule.sigmas[-1]
        return self._drift * end if self._drift is not None and end else None

    def miss(self) -> float | None:
        """How far forecasts were from the real steps that followed, as a share of those, in the worst part."""
        return float(torch.stack(self._misses).mean(0).max()) if self._misses else None

    @property
    def _points(self) -> list[float]:
        return [axis for axis, _ in self._known]

    @property
    def _velocities(self) -> list[Tensor]:
        return [velocity for _, velocity in self._known]

    def _early(self, change: int) -> int:
        """Of a change's further calls, those for the part of the run before it. An unforeseen one goes without."""
        return round(self._per_change * change / len(self._schedule.calls))

    def _corrected(self, x: Tensor, sigma: float) -> Tensor:
        return x if self._drift is None else torch.add(x, self._drift * self._mask, alpha=sigma)

    def _ask(self, x: Tensor, index: int, model: Model, changed: bool) -> Tensor:
        x = self._corrected(x, self._schedule.calls[index].sigma)
        picture = model(x)
        if not self.stopped:
            picture, self._last = self._learn(x, index, picture, changed), index
        return picture

    def _expected(self, x: Tensor, sigma: float) -> Tensor:
        schedule = self._schedule
        weights = [-schedule.time(sigma) * weight for weight in self._ahead(schedule.axis(sigma))]
        return _sum([schedule.gain(sigma), *weights], [x, *self._velocities])

    def _learn(self, x: Tensor, index: int, picture: Tensor, changed: bool) -> Tensor:
        """Keep a real call's velocity. Returns its picture, as of an x that the forecasts before it had not misled."""
        schedule, sigma = self._schedule, self._schedule.calls[index].sigma
        time, axis = schedule.time(sigma), schedule.axis(sigma)
        swamped = SWAMPED * min(max(self._calls / 5, 1), 1.5)  # the sooner the next real step, the less it matters
        trust = 1 / (1 + (sigma / swamped) ** 2) if schedule.predicts_noise else 1.0
        velocity = _sum([schedule.gain(sigma) / time, -trust / time], [x, picture])
        if changed:  # the trend goes on from the new level
            jump = (self._expected(x, sigma) - picture) / time
            for earlier_velocity in self._velocities:
                earlier_velocity.add_(jump)
        elif index > self._last + 1 and axis < self._points[-1]:
            self._misses.append(self._miss(self._expected(x, sigma), picture))
            error = self._hindsight(index, velocity).mul_(self._mask)
            self._drift = error if self._drift is None else self._drift.add_(error)
            picture = torch.add(picture, error * self._mask, alpha=time)
        earlier = [point for point in self._known if point[0] > axis]
        self._known = [*earlier[-2 if self._bend else -1 :], (axis, velocity)]
        return picture

    def _ahead(self, axis: float) -> list[float]:
        """The weights of the known velocities in a forecast."""
        points = self._points
        if len(points) == 1:
            return [1.0]
        slope = min(_DAMPING * (axis - points[-1]) / (points[-1] - points[-2]), (_MOST_WEIGHT - 1) / 2)
        if len(points) == 2:
            return [-slope, 1 + slope]
        curve = _through(points, axis)
        bend = self._bend * min(1, _MOST_WEIGHT / sum(map(abs, curve)))
        return [line + bend * (bent - line) for line, bent in zip((0.0, -slope, 1 + slope), curve, strict=True)]

    def _hindsight(self, index: int, velocity: Tensor) -> Tensor:
        """The drift that makes up for the forecasts since the last real call, by the curve through `velocity`."""
        schedule = self._schedule
        points = [*self._points, schedule.axis(schedule.calls[index].sigma)]
        weights = [0.0] * len(points)
        for sigma, effect in schedule.calls[self._last + 1 : index]:
            axis = schedule.axis(sigma)
            parts = zip(weights, _between(points, axis), [*self._ahead(axis), 0.0], strict=True)
            weights = [so_far + effect * (right - used) for so_far, right, used in parts]
        leverage = schedule.leverage(index)
        return _sum([weight / leverage for weight in weights], [*self._velocities, velocity])

    def _miss(self, expected: Tensor, picture: Tensor) -> Tensor:
        pair = (
            (tensor * self._mask).split(self._parts or tensor.shape[-1], -1) for tensor in (expected - picture, picture)
        )
        return torch.stack([error.norm() / size.norm().clamp_min(1e-12) for error, size in zip(*pair, strict=True)])


def _through(points: Sequence[float], axis: float) -> list[float]:
    """The weights of the values at `points` in the polynomial through them."""
    return [math.prod((axis - b) / (a - b) for b in points if b != a) for a in points]


def _between(points: Sequence[float], axis: float) -> list[float]:
    """The same between the last two points, without the oldest ones if they would weigh too much."""
    curve = _through(points, axis)
    if len(points) > 2 and sum(map(abs, curve)) > _MOST_WEIGHT:
        return [0.0, *_between(points[1:], axis)]
    return curve


def _sum(weights: Sequence[float], tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0] * weights[0]
    for weight, tensor in zip(weights[1:], tensors[1:], strict=True):
        total.add_(tensor, alpha=weight)
    return total
