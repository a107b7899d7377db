"""The choices of one run, be it a decode or a sampling."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..store import Store
from .candidates import Candidate
from .race import Finals, Times, clear_winner, quickest, times_for

_Candidate = TypeVar("_Candidate", bound=Candidate[Any])


class Race(NamedTuple):
    """How candidates are timed for one case."""

    key: str
    """Its name in the store."""
    prepare: Callable[[Any], Callable[[], Tensor]]
    """Given a candidate's `run`, it does what every real use would do first, and returns a function for one sample."""
    samples: float
    """The size of the real work."""
    calls: int = 1
    """How many such pieces of work one preparation serves."""
    is_right: Callable[[Tensor], bool] | None = None
    """Judges a sample's result that differs from the reference's, where that may be the less exact."""
    brief: bool = False
    """Whether one timed run of each candidate must do, because a sample is long."""
    before_each: Callable[[], None] = lambda: None
    """Puts the device as a real call would find it. It is not timed."""


@dataclass(frozen=True)
class Choice(Generic[_Candidate]):
    """The candidate for one case."""

    candidate: _Candidate
    label: str = ""
    """Under which its uses are counted. The reference has none."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """What one use takes with each candidate that has finished the race."""


@dataclass
class Tuner:
    """Without a store nothing races."""

    store: Store | None
    device: torch.device
    checkpoint: Callable[[], None] = lambda: None
    """May raise to cancel."""
    cautious: bool = False
    """Whether the reference is stock's own way, which stays unless it loses by more than the noise."""
    counts: Counter[str] = field(default_factory=Counter)
    """How often each winner other than the reference ran."""
    aside: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """By the kind of work: why each other candidate did not do it."""
    _decided: dict[tuple[object, ...], tuple[str, Times]] = field(default_factory=dict)

    def count(self, choice: Choice[Any]) -> None:
        """Note one use of a choice."""
        if choice.label:
            self.counts[choice.label] += 1

    def choose(
        self,
        work: str,
        candidates: Sequence[_Candidate],
        case: Sequence[object],
        race: Race | None,
        wanted: str | None = None,
    ) -> _Candidate:
        """`decide`, for one use."""
        choice = self.decide(work, candidates, case, race, wanted)
        self.count(choice)
        return choice.candidate

    def decide(
        self,
        work: str,
        candidates: Sequence[_Candidate],
        case: Sequence[object],
        race: Race | None,
        wanted: str | None = None,
    ) -> Choice[_Candidate]:
        """The `wanted` candidate, or else the race's winner. Without either, or if it does not apply: the reference."""
        aside = {candidate.name: reason for candidate in candidates if (reason := candidate.objection(*case))}
        field = {candidate.name: candidate for candidate in candidates if candidate.name not in aside}
        (reference,) = {candidate.reference for candidate in field.values()}
        times: Times = {}
        if wanted is not None:
            name, reason = wanted if wanted in field else reference, f"{wanted} was asked for"
        elif race is None or self.store is None or len(field) == 1:
            name, reason = reference, "the work is too small to race"
        else:
            name, times = self._run_race(self.store, {reference: field[reference], **field}, race)
            reason = "it lost the race"
        for other in field.keys() - {name}:
            aside[other] = "it failed its check" if other in times and times[other] is None else reason
        self.aside[work] = aside
        seconds = {other: times[other][1] * race.samples for other in field if race and times.get(other)}
        return Choice(field[name], "" if name == reference else field[name].label, seconds)

    def _run_race(self, store: Store, field: Mapping[str, Candidate[Any]], race: Race) -> tuple[str, Times]:
        """The winner, and the times."""
        names, size = list(field), race.samples * race.calls
        if (key := (race.key, size, *names)) not in self._decided:
            entrants = {name: partial(race.prepare, candidate.run) for name, candidate in field.items()}
            coarse = [name for name, candidate in field.items() if candidate.coarse]
            finals: Finals = "none" if race.brief else "with the reference" if self.cautious else "contenders"

            def between() -> None:
                self.checkpoint()
                race.before_each()

            times = times_for(store, race.key, entrants, size, self.device, between, coarse, finals, race.is_right)
            if times is None:
                self._decided[key] = names[0], {}
            elif self.cautious:
                self._decided[key] = clear_winner(race.key, names, times, size), times
            else:
                self._decided[key] = quickest({name: times[name] for name in names}, size), times
        return self._decided[key]


def forced_kernel(candidates: Sequence[Candidate[Any]], *case: object) -> str | None:
    """What ROCM_NINODES_KERNELS=force asks for: the first kernel that applies, or the first coarse one."""
    kernels = [candidate for candidate in candidates if candidate.kernel and candidate.objection(*case) is None]
    return max(kernels, key=lambda candidate: candidate.coarse).name if kernels else None
