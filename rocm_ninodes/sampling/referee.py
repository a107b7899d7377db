"""The races of one sampling run: each is decided once, and what its winner saves is added up."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..candidates import Candidate, Choice, Race, choose
from ..store import Store

_Run = TypeVar("_Run")


@dataclass
class Referee:
    """The first candidate of a field is stock's way. Another one must beat it by more than the noise."""

    store: Store
    counts: Counter[str]
    """How often each winner other than stock's way ran."""
    checkpoint: Callable[[], None] = lambda: None
    seconds_saved: float = 0.0
    """By the races' own times."""
    choices: dict[tuple[str, float], Choice[Any]] = field(default_factory=dict)

    def winner(
        self,
        candidates: Sequence[Candidate[_Run]],
        case: object,
        key: str,
        prepare: Callable[[_Run], Callable[[], Tensor]],
        samples: float,
        device: torch.device,
        calls: int = 1,
    ) -> Candidate[_Run]:
        """For one call that is `samples` times the size of the race's sample. One preparation serves `calls`."""
        if (key, samples) not in self.choices:
            race = Race(self.store, key, prepare, samples * calls, device, self.checkpoint, clearly=True)
            self.choices[key, samples] = choose(candidates, [case], race)
        choice = self.choices[key, samples]
        if choice.winner is not candidates[0]:
            self.counts[choice.winner.name] += 1
            self.seconds_saved += choice.saved / calls
        return choice.winner
