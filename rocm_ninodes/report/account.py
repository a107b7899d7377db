"""The record of one run of a workflow, from which a report is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..records.outcome import Fidelity, RunOutcome

Ending = Literal["whole", "part", "nothing", "stopped"]
"""How much of the workflow ran."""


@dataclass(frozen=True)
class Stage:
    """A node whose result reached an output. Nodes are named by the titles that the user sees."""

    title: str
    outcomes: Sequence[RunOutcome] = ()
    """Of our code within it. Any node that is given a tuned VAE or model has some."""
    cached: bool = False
    """Whether those are from an earlier run, whose result ComfyUI has kept."""
    pictures: frozenset[str] = frozenset()
    """The pictures of the run that its result went into."""
    unchecked: bool = False
    """Whether it sampled, decoded or encoded without any of our code."""
    doubt: str = ""
    """Why its outcomes may not tell the whole story, as a phrase."""
    elapsed: float = 0.0
    """The seconds of the whole node, in this run."""
    has_twin: bool = False
    """Whether it is stock's, and could be swapped."""
    writes: bool = False
    """Whether it is stock's, and writes a text with a text encoder."""
    is_foreign: bool = False
    precision_from: str | None = ""
    """The node whose `precision` holds for it: "" for itself, and None for the switch's setting or none at all."""
    forecaster: str = ""
    """The node that has asked for its forecast, if that was not the setting."""
    step_caches: Sequence[str] = ()
    patches: Sequence[str] = ()
    """Stock's step caches, and other packs' nodes, that its model has come through."""

    @property
    def work(self) -> list[RunOutcome]:
        """The outcomes that a report tells of."""
        return [outcome for outcome in self.outcomes if outcome.role != "setup"]

    @property
    def fidelity(self) -> Fidelity:
        """The coarsest that is known."""
        return max((outcome.fidelity for outcome in self.work), default=Fidelity.EXACT)

    @property
    def unknown(self) -> str:
        """Why it may be coarser than that."""
        unseen = any(outcome.steps and outcome.steps.unseen for outcome in self.work)
        return self.doubt or ("another node may have skipped steps unseen" if unseen else "")

    @property
    def seconds(self) -> float:
        """Of our code, in this run."""
        return 0.0 if self.cached else sum(outcome.seconds for outcome in self.work if not outcome.parent)

    @property
    def time_taken(self) -> float:
        """Where no prompt was followed, only our code's time is known."""
        return max(self.elapsed, self.seconds)

    @property
    def warnings(self) -> list[str]:
        """Each once."""
        return list(dict.fromkeys(text for outcome in self.outcomes for text in outcome.warnings))


@dataclass(frozen=True)
class Account:
    """Of one run of one workflow."""

    stages: Sequence[Stage]
    ending: Ending = "whole"
    switch_on: bool = False
    forecast_on: bool = False
    """Whether forecast steps are set for every workflow."""
    on_gpu: bool = False
    kernels_off: str | None = None
    """Why, with what to do."""
