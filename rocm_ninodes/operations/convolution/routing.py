"""Which way each convolution of a model takes. Calls of one signature are decided once."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ...errors import KernelError
from ...kernels.ops import VAE_OPERATIONS
from ...tuning.candidates import Candidate
from ...tuning.tuner import Choice, Race, Tuner
from ..context import Context
from .calls import LEAST_PIXELS, Call, algorithm_for, by_engine, by_torch
from .dense import DenseBlocks

TORCH, OURS = "torch's convolution", "ROCm's convolutions"
Way = Candidate[Callable[[Call], Tensor]]
_STOCK = Choice(Way(TORCH, by_torch, TORCH))
_CALLS_PER_RUN = 100
_VIEWS = (Tensor.view, Tensor.view_as)


class Convolutions(TorchFunctionMode):
    """Within this block, a large 3x3 or 3x3x3 convolution takes the way that has won against torch's."""

    def __init__(self, tuner: Tuner, context_for: Callable[[torch.dtype], Context], model: object = None) -> None:
        """`context_for` is asked once for each dtype, when a layer first needs it.

        In a `model` that works at one size, as an upscale model does, like layers pay for their race together.
        """
        super().__init__()
        weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
        self._layers = Counter(weight.shape[:2] for weight in weights if weight.shape[-2:] == (3, 3))
        self.tuner, self._context_for = tuner, context_for
        self.contexts: dict[torch.dtype, Context] = {}
        self._types = {type(torch.empty(0, device=tuner.device)), torch.nn.Parameter, type(None)}
        self._choices: dict[object, Choice[Way]] = {}
        self._dense = DenseBlocks()

    @property
    def uses(self) -> int:
        """How many calls the engine has done."""
        return self.tuner.counts[OURS]

    def __exit__(self, *failure: Any) -> None:
        self._dense.chain = None
        for context in self.contexts.values():
            context.buffers.release()
        super().__exit__(*failure)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if is_compiling() or torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func is torch.conv2d or func is torch.conv3d:
            with DisableTorchFunction():  # the engine's own operations are not for other modes
                result = self._convolve(*args, **kwargs)
        elif not self.uses:
            pass
        elif func is torch.cat and kwargs.keys() <= {"dim"} and set(map(type, args[0])) <= self._types:
            with DisableTorchFunction():
                result = self._dense.cat(*args, **kwargs)
        else:
            if self._dense.chain is not None:
                with DisableTorchFunction():
                    self._dense.notice((*args, *kwargs.values()))
            if func in _VIEWS:
                return _viewed(func, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if not {type(input), type(weight), type(bias)} <= self._types or torch.is_autocast_enabled(input.device.type):
            return None
        axes = weight.ndim - 2
        if groups != 1 or {*_by_axis(stride, axes), *_by_axis(dilation, axes)} != {1} or input.ndim != weight.ndim:
            return None
        if isinstance(padding, str):
            padding = [size // 2 * (padding == "same") for size in weight.shape[2:]]
        peak = self._dense.peak if self._dense.made(input) else None
        call = Call(input, weight, bias, _by_axis(padding, axes), peak)
        signature = (
            (input.shape, input.stride(), input.dtype, input.device),
            (weight.shape, weight.dtype, weight.device, call.padding),
            None if bias is None else (bias.dtype, bias.device),
        )
        try:
            if (choice := self._choices.get(signature)) is None:
                choice = self._choices[signature] = self._decide(call)
            result = choice.candidate.run(call) if choice.label else None
        except KernelError:  # it has turned itself off, and said so
            self._choices.clear()
            return None
        self.tuner.count(choice)
        return result

    def _decide(self, call: Call) -> Choice[Way]:
        if call.x.device.type != self.tuner.device.type or call.objection():
            return _STOCK
        if call.x.dtype not in self.contexts:
            self.contexts[call.x.dtype] = self._context_for(call.x.dtype)
        context = self.contexts[call.x.dtype]
        is_asked_for = context.rounds or (context.kernels is not None and context.kernels.forced)
        pixels = call.sample_pixels(max(1, self._layers[call.weight.shape[:2]]))
        if not (pixels or is_asked_for):
            return _STOCK
        sample = call.sample(pixels or LEAST_PIXELS)
        algorithm = algorithm_for(context, call)
        ours = Way(OURS, partial(by_engine, context, algorithm), TORCH, coarse=context.mixed)
        kernels = (
            f" with kernels {context.kernels.identity(VAE_OPERATIONS)}" if context.kernels and algorithm.kernel else ""
        )
        key = f"{call.name()}, {algorithm.name}{kernels} in {context.precision} against torch on {pixels} px"

        def prepare(run: Callable[[Call], Tensor]) -> Callable[[], Tensor]:
            # A model whose channels are first will want them back there.
            return lambda: run(sample) if call.is_channels_last else run(sample).contiguous()

        race = Race(key, prepare, call.pixels / sample.pixels, _CALLS_PER_RUN)
        return self.tuner.decide(call.name(), [_STOCK.candidate, ours], [call], race, OURS if is_asked_for else None)


def _by_axis(setting: int | Sequence[int], axes: int) -> tuple[int, ...]:
    listed = (setting,) if isinstance(setting, int) else tuple(setting)
    return listed * axes if len(listed) == 1 else listed


def _viewed(view: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A model may take a view that only torch's layout allows."""
    try:
        return view(x, *args, **kwargs)
    except RuntimeError:
        return view(x.contiguous(), *args, **kwargs)
