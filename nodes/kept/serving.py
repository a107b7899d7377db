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
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.nn import functional

from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.records.outcome import Aside, RunOutcome
from ...rocm_ninodes.sampling.weight_cache import VARIABLE, Entry, cap, most_saving, spare
from .. import host
from ..layers import note_uses
from ..run import Run
from . import memory
from .layers import METHOD, Operands, merges_as_it_pages_in, remade_layers, state_of

GAIN, ABSENCE = "weights dequantized once", "weights are dequantized on every call"
_known: weakref.WeakSet[Any] = weakref.WeakSet()
_too_large: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""By model: the size of a latent with which it has run out of memory beside kept weights."""


def objection_to(patcher: Any, size: int = 0) -> str | None:
    """Why a patcher's weights cannot be kept, in a run on a latent of this size."""
    if patcher.hook_patches or patcher.forced_hooks:
        return "hooks can change the weights between steps"
    if size >= _too_large.get(patcher.model, math.inf):
        return "a run like this one has run out of memory beside kept weights"
    return "gradients are on" if torch.is_grad_enabled() else None


def make_way(patchers: Sequence[Any], size: int = 0) -> bool:
    """After a run of these has run out of memory: free all kept weights. False if there were none."""
    if freed := sum(memory.give_back(patcher.load_device, math.inf) for patcher in patchers):
        _too_large.update({patcher.model: size for patcher in patchers})
    return freed > 0


class Serving:
    """Made once ComfyUI has loaded the model."""

    def __init__(self, run: Run, patcher: Any, dtype: torch.dtype, reserve: float, patience: int = 0) -> None:
        """`reserve` is what the run has yet to allocate. A layer's weight is kept after `patience` calls."""
        self._model, self._device, self._patience = patcher.model, patcher.load_device, patience
        self._cache, self._layers = memory.cache_on(self._device), remade_layers(self._model)
        self._plain = type(torch.empty(0, device=self._device))
        self._hits: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._in_graphs: list[Entry] = []
        """A captured graph reads these, so they outlast an eviction until the run ends."""
        if self._model not in _known:
            _known.add(self._model)
            weakref.finalize(self._model, self._cache.drop, id(self._model))

        sizes = {
            name: (found, layer.out_features * (layer.in_features + 1) * dtype.itemsize)
            for name, (layer, found) in self._layers.items()
        }
        room = min(spare(describe(self._device), self._cache.held()) - reserve, cap())
        self._awaited = most_saving(sizes, room)
        """The layers whose weights may yet be taken into the cache, each with the bytes that it is allowed."""
        self._left_out = sum(size for _, size in sizes.values()) - sum(self._awaited.values())
        self._is_capped = room == cap()
        self._cache.latest_model = id(self._model)
        self._cache.drop(id(self._model), but={name for name in self._awaited if self._entry(name)})
        others = self._cache.held() - self._cache.held(id(self._model))
        memory.give_back(self._device, min(others, others + sum(self._awaited.values()) - room))

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The layers are as they were afterwards."""
        with memory.accounted(self._device), ExitStack() as undo:
            undo.callback(self._in_graphs.clear)
            for name in self._awaited:
                layer = self._layers[name][0]
                vars(layer)[METHOD] = partial(self._forward, name, getattr(layer, METHOD))
                undo.callback(vars(layer).pop, METHOD)
            yield

    def conclude(self, outcome: RunOutcome) -> None:
        """After the run, while the model is still loaded."""
        outcome.kept_bytes += self._cache.held(id(self._model))
        if self._hits:
            note_uses(outcome, {GAIN: self._hits.total()})
        if self._left_out:
            cause = f"{VARIABLE} allows no more" if self._is_capped else "there is no more spare memory"
            what = f"{size_text(self._left_out)} of {ABSENCE}"
            outcome.aside.append(Aside(what, cause, lost=not self._is_capped))

    def _entry(self, name: str) -> Entry | None:
        entry = self._cache.entries.get((id(self._model), name))
        return entry if entry and entry.state == state_of(self._model, self._layers[name][0]) else None

    def _forward(self, name: str, stock: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
        # An option that is set asks for a quantized product.
        if is_compiling() or type(x) is not self._plain or any(options.values()):
            return stock(x, *args, **options)
        with DisableTorchFunction():  # under a mode, each attribute would be a Python call
            call = x.dtype, x.device, args, options
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if (entry := self._entry(name)) and entry.call == call:
            self._hits[name] += 1
            self._awaited.pop(name, None)
            if capturing:
                self._in_graphs.append(entry)
            return functional.linear(x, entry.weight, entry.bias)
        self._misses[name] += 1
        if name not in self._awaited or capturing or self._misses[name] <= self._patience:
            return stock(x, *args, **options)
        return self._keep(name, partial(stock, x, *args, **options), x, call)

    def _keep(self, name: str, stock: Callable[[], Tensor], x: Tensor, call: tuple[Any, ...]) -> Tensor:
        (layer, found), key = self._layers[name], (id(self._model), name)
        self._cache.entries.pop(key, None)
        pages = getattr(layer, "_v_signature", None)
        with host.lasting_allocations():
            with Operands(x) as seen:
                result = stock()
            if merges_as_it_pages_in(layer) and (pages is None or layer._v_signature is not pages):
                return result
            allowed, state = self._awaited.pop(name), state_of(self._model, layer)
            if state is None or len(seen.products) != 1 or id(seen.products[0][2]) != id(result):
                return result
            weight, bias, _ = seen.products[0]
            size = weight.nbytes + (0 if bias is None else bias.nbytes)
            if size <= allowed and weight.device == self._device:
                bias = None if bias is None else bias.clone()  # it may lie in one of ComfyUI's buffers
                self._cache.entries[key] = Entry(weight, bias, found, size, state, call)
        return result


def weights_to_come(run: Run, patchers: Sequence[Any]) -> int:
    """Of loaded models. DynamicVRAM reads a layer at its first use, and pins a copy of it in the system's memory."""
    coming = sum(patcher.model_size() - patcher.loaded_size() for patcher in patchers)
    if run.hardware.shares_host_memory:
        coming += sum(map(host.yet_to_pin, patchers))
    return max(0, int(coming))
