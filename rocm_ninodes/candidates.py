"""A way of doing one piece of work, be it a convolution, a product or an attention, and the choice among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .race import clear_winner, fastest
from .store import Store

_Run = TypeVar("_Run")


@dataclass(frozen=True)
class Candidate(Generic[_Run]):
    """Its name is part of the race store's format."""

    name: str
    run: _Run
    """How it runs. Each kind of work has its own signature."""
    reference: str
    """The candidate whose result it must match. That one applies to every case, and names itself."""
    objection: Callable[..., str | None] = lambda *case: None
    """Given the case: why it does not apply, or None."""
    coarse: bool = False
    """Whether it rounds its operands to fp16, and so is held to fp16's bound even in an fp32 result."""
    kernel: bool = False
    """Whether it launches our own kernels."""


class Race(NamedTuple):
    """How candidates are timed for one case."""

    store: Store
    key: str
    prepare: Callable[[Any], Callable[[], Tensor]]
    """Given a candidate's `run`, it does what every real use would do first, and returns a function for one sample."""
    samples: float
    """The size of the real work."""
    device: torch.device
    checkpoint: Callable[[], None] = lambda: None
    clearly: bool = False
    """Whether the reference stays unless it loses by more than the noise."""


@dataclass(frozen=True)
class Choice(Generic[_Run]):
    """The candidate that runs."""

    winner: Candidate[_Run]
    aside: Mapping[str, str]
    """Why each of the others does not."""
    saved: float = 0.0
    """The seconds by which a clear winner beats the reference."""


def applicable(candidates: Sequence[Candidate[_Run]], *case: object) -> list[Candidate[_Run]]:
    """Those that apply to a case, in their order."""
    return [each for each in candidates if each.objection(*case) is None]


def choose(
    candidates: Sequence[Candidate[_Run]], case: Sequence[object], race: Race | None, wanted: str | None = None
) -> Choice[_Run]:
    """The `wanted` candidate, or else the race's winner. Without either, or if it does not apply: the reference."""
    aside = {each.name: reason for each in candidates if (reason := each.objection(*case))}
    field = {each.name: each for each in candidates if each.name not in aside}
    (name,) = {each.reference for each in field.values()}
    failed: list[str] = []
    saved = 0.0
    if wanted is not None:
        name, reason = wanted if wanted in field else name, f"{wanted} was asked for"
    elif race is None or len(field) == 1:
        reason = "the work is too small to race"
    else:
        entrants = {each: partial(race.prepare, field[each].run) for each in (name, *field)}
        coarse = [each.name for each in field.values() if each.coarse]
        name = fastest(race.store, race.key, entrants, race.samples, race.device, race.checkpoint, coarse, race.clearly)
        times = race.store.get(race.key) or {}
        if race.clearly and entrants.keys() <= times.keys():
            name, saved = clear_winner(race.key, list(entrants), times, race.samples)
        reason, failed = "it lost the race", [each for each in field if each in times and times[each] is None]
    aside |= {each: "it failed its check" if each in failed else reason for each in field if each != name}
    return Choice(field[name], aside, saved)
