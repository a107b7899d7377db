"""Exact forms of a large linear layer. Each is used only where it has won a race on the user's device.

On gfx1151, matrix rows that lie a multiple of 2,048 bytes apart collide in the caches, and that is the usual width of
a denoiser. A copy with a gap after each row gives the same sums.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..policy import dtype_name
from ..tuning.candidates import Candidate, applicable, in_each_library
from ..tuning.tuner import Choice, Race, Tuner

COLLISION_BYTES, GAP_BYTES = 2048, 128
LEAST_WEIGHTS = 1 << 20
SAMPLE_ROWS = (2048, 1024, 512, 256)
"""A race takes the largest of these that it can afford. Fewer rows would not show the rate of a large product."""
CHUNK_ROWS = 8192
"""The activation is padded this many rows at a time, which bounds its scratch memory."""
_RACE_SHARE, _RUNS_OF_AN_ENTRANT = 0.35, 5
"""A shape's race may cost this share of its layers' work in a step. A picture and its prompt may each need one."""

Shapes = Mapping[tuple[int, int], int]
"""By a weight's shape, `[outputs, inputs]`: how many layers of the model have it."""
Multiply = Callable[[Tensor], Tensor]


class Scratch:
    """The padded copies of one run. A buffer lasts until the next of its name is asked for."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}

    def padded(self, name: str, matrix: Tensor) -> Tensor:
        """A copy with a gap after each row."""
        rows, width = matrix.shape
        size = rows * (width * matrix.itemsize + GAP_BYTES)
        if name not in self.buffers or len(self.buffers[name]) < size:
            self.buffers.pop(name, None)
            self.buffers[name] = matrix.new_empty(size, dtype=torch.uint8)
        return self.buffers[name][:size].view(matrix.dtype).view(rows, -1)[:, :width].copy_(matrix)


class Layer(NamedTuple):
    """The case of every candidate."""

    weight: Tensor
    bias: Tensor | None
    scratch: Scratch
    checkpoint: Callable[[], None] = lambda: None

    @property
    def device(self) -> torch.device:
        """Where it runs."""
        return self.weight.device


def plain(layer: Layer) -> Multiply:
    """`[..., inputs] -> [..., outputs]`, as torch does it."""
    return partial(functional.linear, weight=layer.weight, bias=layer.bias)


def padded_weight(layer: Layer) -> Multiply:
    """The same from a padded copy of the weight."""
    return partial(functional.linear, weight=layer.scratch.padded("weight", layer.weight), bias=layer.bias)


def padded_both(layer: Layer) -> Multiply:
    """The same from padded copies of the weight and of the activation."""
    weight = layer.scratch.padded("weight", layer.weight).T
    product = torch.mm if layer.bias is None else partial(torch.addmm, layer.bias)

    def multiply(x: Tensor) -> Tensor:
        rows, out = x.reshape(-1, x.shape[-1]), x.new_empty(*x.shape[:-1], weight.shape[1])
        parts = math.ceil(len(rows) / CHUNK_ROWS)
        for source, target in zip(rows.chunk(parts), out.view(len(rows), -1).chunk(parts), strict=True):
            product(layer.scratch.padded("activation", source), weight, out=target)
        return out

    return multiply


def _no_collision(layer: Layer) -> str | None:
    collides = layer.weight.shape[1] * layer.weight.itemsize % COLLISION_BYTES == 0
    return None if collides else f"its rows are no multiple of {COLLISION_BYTES} bytes"


Form = Candidate[Callable[[Layer], Multiply]]
CANDIDATES: list[Form] = [
    *in_each_library(Form("plain linear", plain, "plain linear")),
    *in_each_library(Form("padded weight", padded_weight, "plain linear", _no_collision)),
    *in_each_library(Form("padded weight and activation", padded_both, "plain linear", _no_collision)),
]


def scratch_bytes(shapes: Shapes, itemsize: int) -> int:
    """The most that the padded copies and a race's sample take together."""
    large = [shape for shape in shapes if math.prod(shape) >= LEAST_WEIGHTS]
    rows = [(outputs, inputs * itemsize + GAP_BYTES) for outputs, inputs in large]
    sizes = ((outputs * row, CHUNK_ROWS * row, 4 * SAMPLE_ROWS[0] * outputs * itemsize) for outputs, row in rows)
    return sum(map(max, zip(*sizes, strict=True)))


def sample_rows(rows: int, layers: int, entrants: int) -> int:
    """For the race of a shape that `layers` layers share, or 0 if a race would cost too much of a step."""
    affordable = min(rows, _RACE_SHARE * layers * rows / (entrants * _RUNS_OF_AN_ENTRANT))
    return next((size for size in SAMPLE_ROWS if size <= affordable), 0)


def race_key(layer: Layer, rows: int) -> str:
    """The name of a layer's race on a sample of `rows`."""
    outputs, inputs = layer.weight.shape
    bias = "" if layer.bias is None else " with bias"
    return f"linear {inputs}x{outputs}{bias} {dtype_name(layer.weight.dtype)} on {rows} rows"


def entrant(layer: Layer, sample: Tensor, run: Callable[[Layer], Multiply]) -> Callable[[], Tensor]:
    """The weight is copied for every real call, so that is a race's preparation. A part of the result is checked."""
    multiply = run(layer)
    return lambda: multiply(sample)[::7]


class LinearForms(TorchFunctionMode):
    """Within this block, a large `F.linear` takes the form that has won. No module or stored weight is touched."""

    def __init__(self, tuner: Tuner, shapes: Shapes, keep: bool = True) -> None:
        """Unless it may `keep` them, the padded copies last for one call only."""
        super().__init__()
        self._keep = keep
        self.tuner, self.scratch, self._shapes = tuner, Scratch(), Counter(shapes)
        # A quantized tensor is a subclass, with kernels of its own.
        self._types = {type(torch.empty(0, device=tuner.device)), torch.nn.Parameter, type(None)}
        self._choices: dict[object, Choice[Form]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not torch.compiler.is_compiling():
            result = self._linear(*args, **kwargs or {})
            if result is not None:
                return result
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """Calls of one signature are decided once."""
        if not {type(input), type(weight), type(bias)} <= self._types:
            return None
        with torch._C.DisableTorchFunction():  # under another mode, each attribute would be a Python call
            if input.is_nested or torch.is_grad_enabled() or torch.is_autocast_enabled(input.device.type):
                return None
            signature = (
                (input.shape, input.dtype, input.device),
                (weight.shape, weight.stride(), weight.dtype, weight.device),
                None if bias is None else (bias.dtype, bias.device),
            )
        layer = Layer(weight, bias, self.scratch if self._keep else Scratch(), self.tuner.checkpoint)
        if (choice := self._choices.get(signature)) is None:
            choice = self._choices[signature] = self._decide(input, layer)
        if not choice.label:
            return None
        self.tuner.count(choice)
        return choice.candidate.run(layer)(input)

    def _decide(self, x: Tensor, layer: Layer) -> Choice[Form]:
        if not _is_usual(x, layer.weight, layer.bias):
            return Choice(CANDIDATES[0])
        outputs, inputs = layer.weight.shape
        rows, entrants = x.numel() // inputs, applicable(CANDIDATES, layer)
        size = sample_rows(rows, self._shapes[outputs, inputs], len(entrants))
        if len(entrants) == 1 or not size:
            return Choice(CANDIDATES[0])

        def prepare(run: Callable[[Layer], Multiply]) -> Callable[[], Tensor]:
            return entrant(layer, x.reshape(rows, -1)[:size], run)

        key = race_key(layer, size)
        return self.tuner.decide(key, entrants, [layer], Race(key, prepare, rows / size))


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    alike = all(tensor is None or (tensor.dtype, tensor.device) == (x.dtype, x.device) for tensor in (weight, bias))
    fits = weight.ndim == 2 and weight.is_contiguous() and x.shape[-1:] == weight.shape[1:]
    return alike and fits and weight.numel() >= LEAST_WEIGHTS and x.is_floating_point() and x.itemsize > 1
