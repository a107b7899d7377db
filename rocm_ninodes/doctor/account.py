"""The one record of a run from which a report is written: what really ran, and what it did to the picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from ..policy import MIXED
from ..records.outcome import OURS, RunOutcome
from ..workflows.twins import PASS_THROUGH

FUSED = "fused attention"
SAVED, SAVED_BY_FUSED = "seconds saved", "seconds saved by fused attention"
SLOWER = "times as long as stock"
FORECAST, TUNED_SAMPLING = "NinodesForecastSteps.sample", "NinodesTuneModel.sample"
FORGOTTEN = "ComfyUI has kept its result from a run that is no longer remembered"
SIXTEEN_BITS = ("bf16", "fp16")


class Fidelity(IntEnum):
    """The one scale, from the finest. It measures what was added to the model's own rounding."""

    EXACT = 0
    NEARLY_EXACT = 1
    ROUNDED = 2
    APPROXIMATE = 3


def samples(outcome: RunOutcome) -> bool:
    """Whether it is a sampler's. A forecast has an outcome of its own, within the sampler's."""
    return "Sampler" in outcome.node or outcome.node == TUNED_SAMPLING


def loads(outcome: RunOutcome) -> bool:
    """Whether it is a loader's."""
    return "Loader" in outcome.node


def direction(outcome: RunOutcome) -> str:
    """For a VAE's, "decode" or "encode"."""
    return next((each for each in ("decode", "encode") if each in outcome.node.lower()), "")


def works(outcome: RunOutcome) -> bool:
    """Whether it did more than hand on a model or a VAE."""
    return outcome.node not in PASS_THROUGH


def fidelity_of(outcome: RunOutcome) -> Fidelity:
    """As far as our own code can see."""
    if outcome.approximate:
        return Fidelity.APPROXIMATE
    if outcome.weights_in or (direction(outcome) and outcome.precision in SIXTEEN_BITS):
        return Fidelity.ROUNDED
    return Fidelity.NEARLY_EXACT if outcome.precision == MIXED else Fidelity.EXACT


def helps(outcome: RunOutcome) -> list[str]:
    """What it did otherwise than stock, in order to save time or memory."""
    found = []
    if outcome.node == FORECAST:
        return ["forecast steps"] if outcome.figures.get("forecast") else []
    if loads(outcome) and outcome.route == OURS:
        found.append("lean loading")
    if direction(outcome) and outcome.route == OURS:
        if SLOWER not in outcome.figures:
            found.append(f"ROCm's own {direction(outcome)}r")
    elif outcome.choices.keys() - {FUSED}:
        found.append("shortcuts in the model's arithmetic")
    if FUSED in outcome.choices:
        found.append(FUSED)
    return found


@dataclass(frozen=True)
class Stage:
    """A node whose result reached an output, by the title that the user sees."""

    title: str
    outcomes: Sequence[RunOutcome] = ()
    """Of our code within it. Any node that is given a tuned VAE or model has some."""
    cached: bool = False
    """Whether those are from an earlier run, whose result ComfyUI has kept."""
    pictures: frozenset[str] = frozenset()
    """The pictures of the run that its result went into."""
    doubt: str = ""
    """What cannot be known of it from its outcomes, as a phrase."""
    forecaster: str = ""
    """The title of the node that has asked for its forecast."""
    step_cache: str = ""
    """The title of the node that may skip its steps, if that is one of stock's."""
    settings: str = ""
    """Where its precision is set, if not in the node itself, as a phrase."""
    by_switch: bool = False
    """Whether that place is the switch's setting, which has nothing as coarse as stock's 16 bits."""
    suggestion: str = ""
    """How it could gain from this pack, as a sentence."""

    @property
    def work(self) -> list[RunOutcome]:
        """The outcomes that a report tells of."""
        return list(filter(works, self.outcomes))

    @property
    def fidelity(self) -> Fidelity:
        """The coarsest that is known."""
        return max(map(fidelity_of, self.work), default=Fidelity.EXACT)

    @property
    def unknown(self) -> str:
        """Why it may be coarser than that."""
        if any(each.figures.get("unknown patches") for each in self.work):
            return self.doubt or "another pack's code is attached to it"
        return self.doubt

    @property
    def seconds(self) -> float:
        """In this run. A forecast lies within its sampler's time, and a tuned VAE within that of a node of ours."""
        if self.cached:
            return 0.0
        if own := [each.seconds for each in self.work if "." not in each.node]:
            return sum(own)
        inner = FORECAST if any(each.node == TUNED_SAMPLING for each in self.work) else None
        return sum(each.seconds for each in self.work if each.node != inner)

    @property
    def saved(self) -> float:
        """The seconds that races have measured as saved in this run."""
        return 0.0 if self.cached else sum(each.figures.get(SAVED, 0) for each in self.work)

    def blamed(self, level: Fidelity) -> list[str]:
        """The titles of the nodes that have made it this coarse."""
        titles = []
        for each in (each for each in self.work if fidelity_of(each) == level):
            if each.figures.get("forecast"):
                titles.append(self.forecaster or self.title)
            elif each.figures.get("step caches"):
                titles.append(self.step_cache or self.title)
            else:
                titles.append(self.title)
        return titles


@dataclass(frozen=True)
class Account:
    """Of one run of one workflow."""

    stages: Sequence[Stage]
    on_gpu: bool = False
    kernels_off: str | None = None
    """Why, with what to do."""
    note: str = ""
    """From the switch."""
