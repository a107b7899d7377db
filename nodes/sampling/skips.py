"""Whether another node skips steps. Step caches have no common mark, so this watches which layers really run."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import nn
from torch.compiler import is_compiling

from ...rocm_ninodes.records.outcome import RunOutcome
from ..foreign import is_compiled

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
        asked = (call for call in self._calls[among] if not call.forecast)
        return sum(min(map(len, call.passes), default=0) < _WHOLE * self._fullest for call in asked)

    @property
    def forecasts(self) -> int:
        """The calls that we have answered."""
        return sum(call.forecast for call in self._calls)

    def note_forecast(self, forecast: bool) -> None:
        """Say whether the call in progress has been answered by us."""
        self._calls[-1].forecast = forecast

    def record(self, outcome: RunOutcome, steps: int) -> None:
        """Put the count into a run's figures, in steps, for a run to which something that may skip is attached."""
        if self.seen:
            outcome.figures["step caches"] = math.ceil(self.count() * steps / self.calls)
        else:
            outcome.figures["unknown patches"] = 1

    def _predict(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self._calls.append(_Call())
        self._open = True
        try:
            return executor(*args, **kwargs)
        finally:
            self._open = False

    def _pass_begins(self, *hook_arguments: object) -> None:
        if not is_compiling() and self._open:
            self._calls[-1].passes.append(set())

    def _layer_runs(self, probe: int, *hook_arguments: object) -> None:
        if not is_compiling() and self._open:
            passes = self._calls[-1].passes
            if not passes:  # a patch has called the model's own code, and so passed its hook by
                passes.append(set())
            passes[-1].add(probe)
            self._fullest = max(self._fullest, len(passes[-1]))


def has_stock_cache(guider: Any) -> bool:
    """Whether ComfyUI's own EasyCache or LazyCache is attached."""
    return "easycache" in guider.model_options["transformer_options"]


@contextmanager
def watching_skips(guider: Any) -> Iterator[Skips]:
    """Watch a run. A block within another shares the outer one's watch."""
    options = guider.model_options  # the run's own copy
    if _KEY in options:
        yield options[_KEY]
        return
    skips = options[_KEY] = Skips()
    kinds = options["transformer_options"].setdefault("wrappers", {})
    # Outermost, because a cache may answer in a wrapper of this kind.
    wrappers = kinds[WrappersMP.PREDICT_NOISE] = {_KEY: [skips._predict], **kinds.get(WrappersMP.PREDICT_NOISE, {})}
    with ExitStack() as undo:
        undo.callback(options.pop, _KEY)
        undo.callback(wrappers.pop, _KEY)
        if layers := _layers_to_watch(guider):
            denoiser = guider.model_patcher.model.diffusion_model
            undo.enter_context(denoiser.register_forward_pre_hook(skips._pass_begins))
            for probe, layer in enumerate(layers):
                undo.enter_context(layer.register_forward_pre_hook(partial(skips._layer_runs, probe)))
        yield skips


def _layers_to_watch(guider: Any) -> list[nn.Module]:
    """None where a hook would break compiled code, or would miss the copies on other GPUs."""
    patcher = guider.model_patcher
    denoiser = getattr(patcher.model, "diffusion_model", None)
    if not isinstance(denoiser, nn.Module) or patcher.get_additional_models_with_key("multigpu"):
        return []
    if is_compiled(patcher, guider.model_options):
        return []
    leaves = [module for module in denoiser.modules() if not module._modules]
    layers = [each for each in leaves if "weight" in each._parameters] or leaves
    count = min(_PROBES, len(layers))
    return [layers[index * len(layers) // count] for index in range(count)]
