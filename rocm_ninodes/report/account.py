"""The record of one run of a workflow, from which a report is written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..records.outcome import Fidelity, RunOutcome, Steps

Ending = Literal["whole", "part", "nothing", "failed", "cancelled"]
"""How much of the workflow ran."""


@dataclass(frozen=True)
class Logged:
    """The warnings and errors that ComfyUI has logged in one node."""

    count: int = 0
    lines: tuple[str, ...] = ()
    """The first few."""
    fault: str = ""
    """What is wrong with a LoRA in it, as a sentence with a place for the node's `{title}`."""


@dataclass(frozen=True)
class Stage:
    """A node whose result reached an output. Nodes are named by the titles that the user sees."""

    title: str
    key: str = ""
    """Its id in the prompt."""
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
    logged: Logged = field(default_factory=Logged)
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
    def steps(self) -> list[Steps]:
        """Those of its samplers and forecasts."""
        return [outcome.steps for outcome in self.work if outcome.steps]

    @property
    def warnings(self) -> list[str]:
        """Our own warnings, each once."""
        return list(dict.fromkeys(text for outcome in self.outcomes for text in outcome.warnings))

    @property
    def fidelity(self) -> Fidelity:
        """The coarsest that is known."""
        return max((outcome.fidelity for outcome in self.work), default=Fidelity.EXACT)

    @property
    def unknown(self) -> str:
        """Why it may be coarser than that."""
        unseen = any(steps.unseen for steps in self.steps)
        return self.doubt or ("another node may have skipped steps unseen" if unseen else "")

    @property
    def tuning(self) -> float:
        """The part of `elapsed` that went into trials and races."""
        seconds = sum(outcome.tuning_seconds for outcome in self.outcomes if not outcome.parent)
        return 0.0 if self.cached else min(seconds, self.elapsed)


@dataclass(frozen=True)
class Account:
    """Of one run of one workflow."""

    stages: Sequence[Stage]
    ending: Ending = "whole"
    failure: str = ""
    """The node that has failed and its error, as a sentence."""
    switch_on: bool = False
    forecast_on: bool = False
    """Whether forecast steps are set for every workflow."""
    device: str = ""
    on_gpu: bool = False
    kernels_off: str | None = None
    """Why, with what to do."""
    host_changes: Sequence[str] = ()
    """Sentences on what is off because ComfyUI has changed."""
