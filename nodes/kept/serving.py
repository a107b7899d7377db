"""One run of one model, in which its layers multiply by their kept weights."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ...rocm_ninodes.device.pace import is_capturing
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.operations.linear.routing import LinearForms
from ...rocm_ninodes.records.outcome import Aside, RunOutcome
from ...rocm_ninodes.sampling.weight_cache import (
    AS_STORED,
    LEAST_SAVING,
    VARIABLE,
    Entry,
    Payoff,
    cap,
    most_saving,
    spare,
)
from ...rocm_ninodes.sampling.weight_check import are_equal, checksum
from ..host.patchers import holding
from ..host.quantized import METHOD, Operands, is_ggufs, is_quantized, remade_layers, sources_of, state_of
from ..host.sampling import HOOKED
from ..host.survey import runs_within
from ..host.torch_insides import without_modes
from ..run.operations import linear_shapes, note_uses
from . import memory

GAIN, ABSENCE = "weights dequantized once", "weights are dequantized on every call"
PAGED = "ComfyUI pages this model's weights (DynamicVRAM)"
_known: weakref.WeakSet[Any] = weakref.WeakSet()
_too_large: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""By model: the size of a latent with which it has run out of memory beside kept weights."""


def objection_to(patcher: Any, options: Any, size: int = 0) -> str | None:
    """Why a patcher's weights cannot be kept, in a run with these model options on a latent of this size."""
    if patcher.is_dynamic():
        return PAGED
    if patcher.hook_patches or patcher.forced_hooks:
        return HOOKED
    if size >= _too_large.get(patcher.model, math.inf):
        return "a run like this one has run out of memory beside kept weights"
    if runs_within(patcher, options, is_ggufs):
        return "another pack's code runs inside the model, and may change its weights"
    return "gradients are on" if torch.is_grad_enabled() else None


def make_way(patchers: Sequence[Any], size: int = 0) -> bool:
    """After a run of these has run out of memory: free all kept weights. False if there were none."""
    if freed := sum(memory.give_back(patcher.load_device, math.inf) for patcher in patchers):
        _too_large.update({patcher.model: size for patcher in patchers})
    return freed > 0


class Serving:
    """The kept weights of one model in one run. It is made once ComfyUI has loaded the model."""

    def __init__(
        self,
        patcher: Any,
        dtype: torch.dtype,
        reserve: float,
        forms: LinearForms | None,
        patience: int = 0,
        wary: bool = False,
    ) -> None:
        """`reserve` is what the run has yet to allocate. A layer's weight is kept after `patience` calls, unless
        `forms` reads it as it is stored.

        It is `wary` where another pack's code runs between the passes.
        """
        self._forms = forms
        self._model = patcher.model
        self._device = patcher.load_device
        self._patience = patience
        self._wary = wary
        self._cache = memory.cache_on(self._device)
        self._plain = type(torch.empty(0, device=self._device))
        self._calls: Counter[str] = Counter()
        self._hits = 0
        if self._model not in _known:
            _known.add(self._model)
            weakref.finalize(self._model, self._cache.drop, id(self._model))

        self._layers = remade_layers(self._model)
        weights = {name: layer.out_features * layer.in_features for name, (layer, _) in self._layers.items()}
        linear_weights = sum(math.prod(shape) * count for shape, count in linear_shapes(self._model).items())
        self._payoff = Payoff(sum(weights.values()) / max(1, linear_weights), wary)
        sizes = {
            name: (found, (weights[name] + layer.out_features) * dtype.itemsize)
            for name, (layer, found) in self._layers.items()
            if layer.weight.device == self._device  # ComfyUI brings any other over for each call
        }
        room = min(spare(describe(self._device), self._cache.held()) - reserve, cap())
        self._awaited = most_saving(sizes, room)
        """The layers whose weights may yet be taken into the cache, each with the bytes that it is allowed."""
        self._chosen = set(self._awaited)
        self._left_out = sum(size for _, size in sizes.values()) - sum(self._awaited.values())
        self._is_capped = room == cap()
        self._cache.latest_model = id(self._model)
        self._drop_stale()
        others = self._cache.held() - self._cache.held(id(self._model))
        memory.give_back(self._device, min(others, others + sum(self._awaited.values()) - room))

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The layers are as they were afterwards."""
        with memory.accounted(self._device), ExitStack() as undo:
            undo.callback(self._drop_unless_it_pays)
            for name, (layer, _) in self._layers.items():
                undo.enter_context(holding(layer, {METHOD: partial(self._forward, name, getattr(layer, METHOD))}))
            yield

    def before_next_pass(self) -> None:
        """Let go of what does not pay, and of what another pack may have changed."""
        self._drop_unless_it_pays()
        if self._wary:
            self._drop_stale()

    def conclude(self, outcome: RunOutcome) -> None:
        """Record what was kept, and why anything was not."""
        outcome.kept_bytes += self._cache.held(id(self._model))
        if self._hits:
            note_uses(outcome, {GAIN: self._hits})
        if not self._payoff.could_be_enough:
            outcome.aside.append(Aside(ABSENCE, f"keeping them would save under {LEAST_SAVING:.0%} of this work"))
        elif self._left_out:
            cause = f"{VARIABLE} allows no more" if self._is_capped else "there is no more spare memory"
            what = f"{size_text(self._left_out)} of {ABSENCE}" if self._payoff.is_enough else ABSENCE
            outcome.aside.append(Aside(what, cause, lost=not self._is_capped))

    def _drop_unless_it_pays(self) -> None:
        if not self._payoff.is_enough:
            self._cache.drop(id(self._model))

    def _drop_stale(self) -> None:
        """Another pack may write into a stored weight, and tell nobody."""
        with without_modes():
            entries = {name: entry for name in self._chosen if (entry := self._entry(name))}
            sums = {name: checksum(sources_of(self._layers[name][0])) for name in entries}
            sound = {name for name, entry in entries.items() if are_equal(entry.checksum, sums[name])}
        self._cache.drop(id(self._model), but=sound)

    def _entry(self, name: str) -> Entry | None:
        entry = self._cache.entries.get((id(self._model), name))
        return entry if entry and entry.state == state_of(self._model, self._layers[name][0]) else None

    def _forward(self, name: str, stock: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
        # An option that is set asks for a quantized product. A captured graph would outlast an eviction.
        if is_compiling() or type(x) is not self._plain or any(options.values()) or is_capturing(self._device):
            return stock(x, *args, **options)
        self._calls[name] += 1
        with without_modes():
            call = x.dtype, x.device, args, options
            if self._calls[name] == self._patience + 1:
                self._note_work(name, x)
        if (entry := self._entry(name)) and entry.call == call:
            self._hits += 1
            self._awaited.pop(name, None)
            return functional.linear(x, entry.weight, entry.bias)
        if name in self._awaited and self._calls[name] > self._patience and self._payoff.is_enough:
            return self._keep(name, partial(stock, x, *args, **options), x, call)
        return stock(x, *args, **options)

    def _note_work(self, name: str, x: Tensor) -> None:
        layer, found = self._layers[name]
        shape = x.shape
        if self._forms and is_quantized(layer.weight) and self._forms.reads_bytes(x, layer.weight.to(x.dtype)):
            found = AS_STORED
            self._chosen.discard(name)
            self._awaited.pop(name, None)
            self._cache.entries.pop((id(self._model), name), None)
        tokens = shape[-2] if len(shape) > 1 else 1
        self._payoff.note(found, layer.out_features, shape[-1], math.prod(shape[:-1]), tokens, name in self._chosen)

    def _keep(self, name: str, stock: Callable[[], Tensor], x: Tensor, call: tuple[Any, ...]) -> Tensor:
        layer, found = self._layers[name]
        key = id(self._model), name
        self._cache.entries.pop(key, None)
        with Operands(x) as seen:
            result = stock()
        allowed = self._awaited.pop(name)
        state = state_of(self._model, layer)
        if state is None or len(seen.products) != 1 or id(seen.products[0][2]) != id(result):
            return result
        weight, bias, _ = seen.products[0]
        size = weight.nbytes + (0 if bias is None else bias.nbytes)
        if size <= allowed and weight.device == self._device:
            bias = None if bias is None else bias.clone()  # it may lie in one of ComfyUI's buffers
            with without_modes():
                self._cache.entries[key] = Entry(weight, bias, found, size, state, call, checksum(sources_of(layer)))
        return result


def weights_to_come(patchers: Sequence[Any]) -> int:
    """The bytes of these models that are not on the device yet."""
    return max(0, int(sum(patcher.model_size() - patcher.loaded_size() for patcher in patchers)))
