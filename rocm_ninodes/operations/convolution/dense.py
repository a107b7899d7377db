"""Dense blocks, such as ESRGAN's, whose every layer reads all earlier ones: `cat(x, a)`, `cat(x, a, b)` and so on.

Such a chain shares one buffer, and each `cat` copies only its new piece. That is safe while the last result is gone,
and nothing but a convolution has been given a piece or the buffer. Anything else ends the chain.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...device.halves import Peak, peak_of
from ...device.operands import tensors_in
from ...kernels.operation import ALIGNMENT


@dataclass
class _Chain:
    start: tuple[int, ...]
    """The channels of the pieces of its first `cat`."""
    buffer: Tensor | None
    """`[B, H, W, C]`. None until a chain with this start has been seen to grow."""
    pieces: list[weakref.ref[Tensor]] = field(default_factory=list)
    result: weakref.ref[Tensor] | None = None
    storages: set[int] = field(default_factory=set)
    peak: Peak | None = None
    measured: int = 0
    """The channels that `peak` covers."""


class DenseBlocks:
    """It must be shown every torch function that a model calls."""

    def __init__(self) -> None:
        self.chain: _Chain | None = None
        self._widths: dict[tuple[int, ...], int] = {}
        """By a chain's start, the channels that it has grown to."""

    def cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
        """None where torch is to do it."""
        chain, self.chain = self.chain, None
        if dim != 1 or not _are_alike(tensors):
            return None
        widths = tuple(piece.shape[1] for piece in tensors)
        if chain is not None and _goes_on(chain, tensors):
            self._widths[chain.start] = max(sum(widths), self._widths.get(chain.start, 0))
            if chain.buffer is not None and sum(widths) > chain.buffer.shape[3]:
                chain.buffer = None
        else:
            size = len(tensors[0]), *tensors[0].shape[2:], self._widths.get(widths, 0)
            chain = _Chain(widths, tensors[0].new_empty(size) if widths in self._widths else None)
        self.chain, known = chain, len(chain.pieces)
        chain.pieces = list(map(weakref.ref, tensors))
        if chain.buffer is None:
            return None
        result = chain.buffer[..., : sum(widths)].movedim(3, 1)
        for piece, target in zip(tensors[known:], result.split(widths, 1)[known:], strict=True):
            target.copy_(piece)
        chain.result, chain.storages = weakref.ref(result), _storages([result, *tensors])
        return result

    def notice(self, arguments: Iterable[object]) -> None:
        """Of any other function, which may write to them or keep a view."""
        if self.chain is not None and not self.chain.storages.isdisjoint(_storages(arguments)):
            self.chain = None

    def made(self, x: Tensor) -> bool:
        """Whether it is the result of the latest `cat`."""
        return self.chain is not None and self.chain.result is not None and self.chain.result() is x

    def peak(self) -> Peak:
        """Of that result. Only the channels that are new are read."""
        chain = self.chain
        assert chain
        assert chain.result
        if (result := chain.result()) is not None and chain.measured < result.shape[1]:
            new = peak_of(result[:, chain.measured :])
            chain.peak = Peak(torch.maximum(chain.peak.value, new.value)) if chain.peak else new
            chain.measured = result.shape[1]
        assert chain.peak
        return chain.peak


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    kinds = {(type(x), x.dtype, x.device, x.ndim, x.shape[:1], x.shape[2:]) for x in tensors}
    fit = len(kinds) == 1 and len(tensors) > 1 and tensors[0].ndim == 4
    return fit and all(x.shape[1] % ALIGNMENT == 0 for x in tensors)


def _goes_on(chain: _Chain, tensors: Sequence[Tensor]) -> bool:
    repeats = all(known() is piece for known, piece in zip(chain.pieces, tensors, strict=False))
    return repeats and len(tensors) > len(chain.pieces) and (chain.result is None or chain.result() is None)


def _storages(values: Iterable[object]) -> set[int]:
    return {id(tensor.untyped_storage()) for tensor in tensors_in(values) if tensor.layout == torch.strided}
