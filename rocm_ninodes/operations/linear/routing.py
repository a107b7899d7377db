"""Which form each `F.linear` of a run takes. Calls of one signature are decided once."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...device.pace import is_capturing
from ...device.retries import Retry, is_kernel_failure, with_retries
from ...tuning.candidates import applicable
from ...tuning.tuner import Choice, Race, Tuner, forced_kernel
from .. import operators
from . import forms
from .forms import CANDIDATES, Form, Layer, Shapes
from .fused import FusedLinear, Operands

_STOCKS = Choice(CANDIDATES[0])


class Quantized(NamedTuple):
    """A weight that stock would dequantize for a plain product."""

    dequantize: Callable[[], Tensor]
    e4m3: tuple[Tensor, Tensor] | None
    """Its values and their one fp32 scale, if it is stored so."""


class LinearForms(TorchFunctionMode):
    """Within this block, a large `F.linear` takes the form that has won. No module or stored weight is touched."""

    def __init__(
        self,
        tuner: Tuner,
        fused: FusedLinear,
        shapes: Shapes,
        quantized: Callable[[Tensor], Quantized | None] = lambda weight: None,
        is_dequantized: Callable[[Tensor], bool] = lambda weight: False,
    ) -> None:
        """`quantized` looks into a subclass of tensor. Any that it does not know has kernels of its own.

        `is_dequantized` says whether it knows one, in code that torch.compile can trace.
        """
        super().__init__()
        self.tuner = tuner
        self.declined = 0, ""
        """The size of the largest call that our kernel did not do, and why."""
        self.fused = fused
        self._shapes = Counter(shapes)
        self._quantized = quantized
        self._is_dequantized = is_dequantized
        self._plain = {type(torch.empty(0, device=tuner.device)), torch.nn.Parameter, type(None)}
        self._choices: dict[object, Choice[Form]] = {}
        choices = self._choices
        self._retries = [Retry[None](is_kernel_failure, lambda *_: choices.clear(), repeats=True)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            result = (self._in_a_graph if is_compiling() else self.multiply)(*args, **kwargs or {})
            if result is not None:
                return result
        return func(*args, **kwargs or {})

    def serving(self) -> AbstractContextManager[None]:
        """The mode, for compiled code too."""
        return operators.serving(self, operators.MULTIPLYING, self.multiply)

    def _in_a_graph(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """It reads nothing that differs from run to run, because the graph would depend on that."""
        if not (operators.is_plain(input) and operators.is_plain(bias)):
            return None
        if not (operators.is_plain(weight) or self._is_dequantized(weight)):
            return None
        is_large = weight.ndim == 2 and weight.numel() >= forms.LEAST_WEIGHTS
        if not (is_large and operators.may_stand_in(input, weight, bias)):
            return None
        result: Tensor = operators.fused_linear(input, weight, bias)
        return result

    def multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """None if the call is left to stock."""
        with DisableTorchFunction():  # under another mode, each attribute would be a Python call
            if not self._choice(input, weight, bias).label:
                return None
            return with_retries(lambda _: self._attempt(input, weight, bias), None, self._retries)

    def reads_bytes(self, x: Tensor, weight: Tensor) -> bool:
        """Whether a product takes this quantized weight as it is stored."""
        with DisableTorchFunction():
            return self._bytes_of(x, weight) is not None and self._choice(x, weight, None).candidate.kernel

    def _attempt(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        choice = self._choice(x, weight, bias)
        if not choice.label:
            return None
        result = choice.candidate.run(self._layer(x, weight, bias))(x)
        self.tuner.count(choice)
        return result

    def _choice(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Choice[Form]:
        if not {type(x), type(bias)} <= self._plain or x.is_nested:
            return _STOCKS
        if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
            return _STOCKS
        if type(weight) in self._plain:
            storage: object = weight.stride()
        elif quantized := self._quantized(weight):
            storage = quantized.e4m3 is None
        else:
            return _STOCKS
        signature = (
            (x.shape, x.dtype, x.device),
            (weight.shape, weight.dtype, weight.device, storage),
            None if bias is None else (bias.shape, bias.dtype, bias.device),
        )
        if signature not in self._choices:
            if is_capturing(x.device):
                return _STOCKS
            decide = self._decide if _is_usual(x, weight, bias) else lambda *_: _STOCKS
            self._choices[signature] = with_retries(lambda _: decide(x, weight, bias), None, self._retries)
        return self._choices[signature]

    def _bytes_of(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """For many rows, widening the weight once costs less than widening it in every tile."""
        is_few = math.prod(x.shape[:-1]) < forms.FEW_ROWS
        quantized = self._quantized(weight) if is_few and type(weight) not in self._plain else None
        return quantized.e4m3 if quantized else None

    def _layer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
        if stored := self._bytes_of(x, weight):
            operands = Operands(stored[0], bias, stored[1])
        else:
            if type(weight) not in self._plain and (quantized := self._quantized(weight)):
                weight = quantized.dequantize()
            operands = Operands(weight, bias)
        return Layer(weight, operands, x.dtype, math.prod(x.shape[:-1]), self.fused, self.tuner.checkpoint)

    def _decide(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Choice[Form]:
        outputs, inputs = weight.shape
        if outputs * inputs < forms.LEAST_WEIGHTS and not self.fused.forced:
            return _STOCKS
        layer = self._layer(x, weight, bias)
        if not layer.operands.weight.is_contiguous():
            return _STOCKS
        work = f"linear {inputs}x{outputs} on {layer.rows} rows"
        entrants = applicable(CANDIDATES, layer)
        wanted = forced_kernel(entrants, layer) if self.fused.forced else None
        race = self._race(x, layer, entrants) if len(entrants) > 1 and not wanted else None
        choice = self.tuner.decide(work, CANDIDATES, [layer], race, wanted)
        if not choice.candidate.kernel:
            reason = self.tuner.aside[work][forms.THIN_FUSED if layer.rows < forms.FEW_ROWS else forms.FUSED]
            self.declined = max(self.declined, (layer.rows * outputs * inputs, reason))
        return choice

    def _race(self, x: Tensor, layer: Layer, entrants: list[Form]) -> Race | None:
        """One whose result is stored, or else the largest that the layer's calls can pay for."""
        outputs, inputs = layer.operands.weight.shape
        keys = {size: forms.race_key(layer, entrants, size) for size in forms.sample_sizes(layer.rows)}
        work = layer.rows, outputs * inputs, self._shapes[outputs, inputs], len(entrants)
        stored = [size for size, key in keys.items() if self.tuner.store and self.tuner.store.get(key)]
        sizes = stored or [size for size in keys if forms.is_affordable(size, *work)]
        return forms.race(keys[sizes[0]], layer, x.reshape(-1, inputs)[: sizes[0]]) if sizes else None


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    alike = all(tensor is None or (tensor.dtype, tensor.device) == (x.dtype, x.device) for tensor in (weight, bias))
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return alike and fits and x.numel() * weight.numel() > 0 and x.is_floating_point() and x.itemsize > 1
