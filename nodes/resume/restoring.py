"""The sampler feature that saves each answer of the model's, and serves the saved ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...rocm_ninodes import __version__
from ...rocm_ninodes.records.outcome import Aside
from ...rocm_ninodes.resume.answers import digest
from ...rocm_ninodes.resume.replay import Answer, Replay
from ...rocm_ninodes.workflows.kinds import TypedPrompt
from ..host.catalog import kind_of
from ..host.execution import RunningNode, running_node
from ..host.replaying import conditions_of, files_named, keeps_state, question_of
from ..host.sampling import other_models
from ..host.survey import Survey
from ..host.version import host_identity
from ..run import life
from ..run.history import signatures
from ..run.recording import weight_sample
from ..run.running import Run
from ..sampling.feature import Feature, models_of
from ..sampling.skips import note_restored
from .keeper import Keeper

_CHANGED = "a model, a file, a setting or ComfyUI has changed, or the saved steps are gone"
_DIFFERS = "the model no longer gives what it gave before"
_HANDED = "the sampler or its guidance may keep a memory of earlier steps in the model"


class _Answers:
    """One sampler's, through the keeper."""

    def __init__(self, keeper: Keeper, name: str, node: str) -> None:
        self._keeper = keeper
        self._shelf = keeper.saving.shelf
        self._name = name
        self._node = node
        if self._shelf.has_steps(name):  # they may be another prompt's, which differs only after this sampler
            with keeper.guarded():
                keeper.saving.record.samplers[name] = node
            keeper.tick(now=True)

    def read(self, question: str) -> bytes:
        return self._shelf.read_answer(self._name, question)

    def write(self, question: str, data: bytes) -> None:
        self._keeper.add(self._name, self._node, question, data)

    def clear(self) -> None:
        self._shelf.delete_steps(self._name)


class Restoring(Feature):
    """It lasts for all attempts at a run. It must attach first, so that it meets none of our own patches."""

    absence = "the steps are not saved"

    def __init__(self, run: Run, guider: Any, survey: Survey, sigmas: Tensor) -> None:
        super().__init__(run, guider, survey)
        self._sigmas = sigmas
        self._replay: Replay | None = None
        self._cause = ""
        """Why no step is restored."""
        self._restored = 0

    def begin(self, way: object, steps_done: Callable[[], int]) -> None:
        """Before each attempt. One that samples in another `way` has answers of its own."""
        self._way = way
        self._steps_done = steps_done

    def concerns_model(self) -> bool:
        return self._place is not None

    @cached_property
    def _place(self) -> tuple[Keeper, RunningNode, int] | None:
        """With a number for this sampling, as one node may sample many times."""
        watch = life.watched()
        node = running_node()
        if watch is None or watch.keeper is None or node is None:
            return None
        watch.keeper.samplings[node.key] += 1
        return watch.keeper, node, watch.keeper.samplings[node.key]

    @contextmanager
    def attached(self) -> Iterator[None]:
        assert self._place is not None
        keeper, node, number = self._place
        self._restored = 0
        self._replay = None
        self._cause = keeps_state(self.guider, models_of(self.guider).values(), self.survey) or ""
        with keeper.guarded():
            record = keeper.saving.record
            record.sampler = TypedPrompt(node.prompt, kind_of).title(node.key)
            record.step = 0
            record.steps = len(self._sigmas) - 1
            record.starts_again = self._cause
        if not self._cause:
            with keeper.tolerant():
                self._replay = Replay(_Answers(keeper, self._name(node, number), node.key), keeper.tolerant)
        with self.wrapping(WrappersMP.CALC_COND_BATCH, partial(self._answer, keeper)):
            yield

    def _name(self, node: RunningNode, number: int) -> str:
        """A digest of all that is known to decide the model's answers, besides the latent and the sigma."""
        sources = signatures(node.prompt, [node.key], life.in_force())
        files = sorted(state for key in sources for state in files_named(node.prompt[key].get("inputs")))
        software = [__version__, host_identity(), torch.__version__, self.run.hardware.name, self.run.policy.profile]
        # The check sees only the first step, on which a ControlNet need not act.
        helpers = map(weight_sample, other_models(self.guider.model_patcher, self.guider.conds)[0])
        given = (self._sigmas, *conditions_of(self.guider), sorted(map(digest, helpers)))
        return digest(sources[node.key], number, files, software, self._way, *given)

    def _answer(self, keeper: Keeper, executor: Any, *args: Any, **kwargs: Any) -> Answer:
        ask: Callable[[], Answer] = partial(executor, *args, **kwargs)
        record = keeper.saving.record
        record.step = min(self._steps_done(), record.steps)
        replay = self._replay
        question = None
        with keeper.tolerant():
            if replay and not (replay.is_over and keeper.failure):
                question = question_of(self.guider, *args, **kwargs)
                if question is None:
                    self._cause = record.starts_again = _HANDED
        if replay is None or question is None:
            self._replay = None
            return ask()
        if replay.restored and not replay.is_over:
            self._restored = record.step
        answer = replay.answer(ask, *question)
        if not replay.is_over:
            note_restored(self.guider)
        return answer

    def conclude(self) -> None:
        assert self._place is not None
        keeper, node, number = self._place
        saving = keeper.saving
        outcome = self.run.outcome
        saving.record.step = saving.record.steps
        if (replay := self._replay) and replay.restored and not replay.is_over:
            self._restored = saving.record.steps
        outcome.restored = self._restored
        if self._restored:
            outcome.details.append(f"with {self._restored} steps restored")
        elif replay and replay.has_differed:
            outcome.aside.append(Aside("the sampler started again", _DIFFERS, lost=True))
        elif self._cause and saving.is_resumed:
            outcome.aside.append(Aside("the sampler started again", self._cause, lost=True))
        elif replay and not replay.restored and number == 1 and node.key in saving.earlier_steps.values():
            outcome.aside.append(Aside("the sampler started again", _CHANGED, lost=True))
        if keeper.failure:
            outcome.aside.append(Aside("not all steps were saved", keeper.failure, lost=True))
