"""A feature of a sampling run is one object, made for that run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from comfy.model_patcher import ModelPatcher

from ...rocm_ninodes.records.outcome import Aside
from ..host import needs
from ..host.survey import Survey
from ..run.fallback import optional
from ..run.operations import note_uses
from ..run.running import Run

WITHIN = "NinodesTuneModel.sample"
"""Names a run within a sampler that is not ours."""


class Feature(ABC):
    """It is asked whether it applies before any of our features has attached, so it never meets their patches."""

    absence = ""
    """What the log says if it stands aside."""
    service = needs.SAMPLING
    """What it needs of the host."""

    def __init__(self, run: Run, guider: Any, survey: Survey) -> None:
        self.run = run
        self.guider = guider
        self.survey = survey
        self.counts: Counter[str] = Counter()
        """How often it has been of use, by name."""

    @property
    def denoiser(self) -> Any:
        """The network that the run samples with."""
        return self.guider.model_patcher.model.diffusion_model

    def concerns_model(self) -> bool:
        """Whether it is meant for this kind of model. If not, nothing is said."""
        return True

    def objection(self) -> str | None:
        """Why it cannot apply to this run."""
        return None

    @abstractmethod
    def attached(self) -> AbstractContextManager[object]:
        """For the length of one attempt. It leaves nothing behind."""

    @contextmanager
    def wrapping(self, kind: str, wrapper: Callable[..., Any]) -> Iterator[None]:
        """Add the innermost wrapper of a kind to the run's own copy of the options."""
        wrappers = self.guider.model_options["transformer_options"].setdefault("wrappers", {}).setdefault(kind, {})
        wrappers[key := f"rocm_ninodes {type(self).__name__}"] = [wrapper]
        try:
            yield
        finally:
            del wrappers[key]

    def aside(self, objection: str) -> Aside:
        """For the run's outcome."""
        return Aside(self.absence, objection, lost=True)

    def reset(self) -> None:
        """Forget an attempt that failed."""
        self.counts.clear()

    def conclude(self) -> None:  # noqa: B027
        """Add to the run's outcome, after an attempt that has ended well."""


@contextmanager
def attached(run: Run, features: Sequence[Feature]) -> Iterator[None]:
    """One attempt with those of the features that apply. If it ends well, the run's outcome gets what they did."""
    willing = []
    objections = {}
    for feature in features:
        with optional(run, feature.absence):
            if not feature.concerns_model():
                continue
            if objection := feature.service.lack or feature.objection():
                objections[feature] = objection
            else:
                willing.append(feature)
    active = []
    with ExitStack() as undo:
        for feature in willing:
            with optional(run, feature.absence):
                undo.enter_context(feature.attached())
                active.append(feature)
        yield
    run.outcome.aside += [feature.aside(objection) for feature, objection in objections.items()]
    for feature in active:
        note_uses(run.outcome, feature.counts)
        with optional(run, feature.absence):
            feature.conclude()


def models_of(guider: Any) -> dict[str, Any]:
    """By attribute. Some guiders have a second model for the negative pass."""
    return {name: member for name, member in vars(guider).items() if isinstance(member, ModelPatcher)}
