"""Whether another node skips steps. Step caches have no common mark, so this watches which layers really run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn
from torch.compiler import is_compiling

from ...rocm_ninodes.records.outcome import Steps
from ..host.survey import Survey

_KEY = "rocm_ninodes_skips"
_PROBES = 32
"""So many layers are watched, evenly spread over the model."""
_WHOLE = 0.5
"""A pass that runs less than this share of the fullest one was cut short. One without a model's own side branch, such
as VACE's, or with guidance that skips a few layers, stays above it."""


@dataclass
class _Call:
    """Of the sampler to its guider."""

    passes: list[set[int]] = field(default_factory=list)
    """For each pass through the model, the watched layers that ran."""
    forecast: bool = False
    restored: bool = False
    """Whether a saved answer has stood in for the model."""


class Skips:
    """For one attempt at a run."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._fullest = 0
        self._open = False

    @property
    def calls(self) -> int:
        """How often the sampler has called its guider."""
        return len(self._calls)

    @property
    def seen(self) -> bool:
        """Whether the model's layers could be watched."""
        return self._fullest > 0

    def count(self, among: slice = slice(None)) -> int:
        """The calls on which another node kept all or much of the model from running."""
        if not self.seen:
            return 0
        asked = (call for call in self._calls[among] if not (call.forecast or call.restored))
        return sum(min(map(len, call.passes), default=0) < _WHOLE * self._fullest for call in asked)

    @property
    def forecasts(self) -> int:
        """The calls that we have answered."""
        return sum(call.forecast for call in self._calls)

    def note_forecast(self, forecast: bool) -> None:
        """Say whether the call in progress has been answered by us."""
        self._calls[-1].forecast = forecast

    def note_restored(self) -> None:
        """Say that the call in progress has been answered from a saved run."""
        if self._open:
            self._calls[-1].restored = True

    def steps(self, total: int, survey: Survey) -> Steps:
        """For the outcome of a run of `total` steps."""
        skipped, unseen = self.count(), survey.may_skip and not self.seen
        real = self.calls - self.forecasts - skipped
        return Steps(total, real, 0, skipped, stock_cache=survey.stock_cache, foreign=survey.foreign, unseen=unseen)

    def predict(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self._calls.append(_Call())
        self._open = True
        try:
            return executor(*args, **kwargs)
        finally:
            self._open = False

    def pass_begins(self, *hook_arguments: object) -> None:
        if not is_compiling() and self._open:
            self._calls[-1].passes.append(set())

    def layer_runs(self, probe: int, *hook_arguments: object) -> None:
        if not is_compiling() and self._open:
            passes = self._calls[-1].passes
            if not passes:  # a patch has called the model's own code, and so passed its hook by
                passes.append(set())
            passes[-1].add(probe)
            self._fullest = max(self._fullest, len(passes[-1]))


@contextmanager
def watching_skips(guider: Any, survey: Survey) -> Iterator[Skips]:
    """Watch a run. A block within another shares the outer one's watch."""
    options = guider.model_options  # the run's own copy
    if _KEY in options:
        yield options[_KEY]
        return
    skips = options[_KEY] = Skips()
    kinds = options["transformer_options"].setdefault("wrappers", {})
    # Outermost, because a cache may answer in a wrapper of this kind.
    wrappers = kinds[WrappersMP.PREDICT_NOISE] = {_KEY: [skips.predict], **kinds.get(WrappersMP.PREDICT_NOISE, {})}
    with ExitStack() as undo:
        undo.callback(options.pop, _KEY)
        undo.callback(wrappers.pop, _KEY)
        denoiser = guider.model_patcher.model.diffusion_model
        if isinstance(denoiser, nn.Module) and not survey.opaque:  # a hook would break a graph, or miss other GPUs
            undo.enter_context(denoiser.register_forward_pre_hook(skips.pass_begins))
            for probe, layer in enumerate(_layers_to_watch(denoiser)):
                undo.enter_context(layer.register_forward_pre_hook(partial(skips.layer_runs, probe)))
        yield skips


def note_restored(guider: Any) -> None:
    """So that a run's watch, if it has one, does not take a restored call for a skipped one."""
    if skips := guider.model_options.get(_KEY):
        skips.note_restored()


def _layers_to_watch(denoiser: nn.Module) -> list[nn.Module]:
    leaves = [module for module in denoiser.modules() if not list(module.children())]
    layers = [leaf for leaf in leaves if "weight" in dict(leaf.named_parameters())] or leaves
    count = min(_PROBES, len(layers))
    return [layers[index * len(layers) // count] for index in range(count)]
