"""A prompt's projections, made once for a whole run, and once for all its identical padding rows.

The layers stay the host's. While attached, a hook hands a layer only the rows that it has not seen, and a second
hook makes its output whole again. Prompts are told apart by value, so one that changes during the run is safe.
"""

import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

_MAX_PROMPTS = 24


@dataclass
class _Prompt:
    rows: Tensor
    """`[B, n, C]`. The last of them repeats up to `length`."""
    length: int
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)


class PromptMemo:
    """Keeps at most `limit` bytes of projections, and counts in `savings` what it spared."""

    def __init__(self, limit: int, savings: Counter[str]) -> None:
        self._limit, self._savings = limit, savings
        self._prompts: deque[_Prompt] = deque(maxlen=_MAX_PROMPTS)
        self._seen: deque[tuple[Tensor, _Prompt]] = deque(maxlen=2)  # text and image rows alternate
        self._made: deque[tuple[weakref.ref[Tensor], int]] = deque(maxlen=4)
        self._current: _Prompt | None = None

    @contextmanager
    def attached(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Serve these layers, each a function `[B, L, C] -> [B, L, K]` of single rows, and forget all at the end."""
        with ExitStack() as undo:
            for store in (self._prompts, self._seen, self._made):
                undo.callback(store.clear)
            undo.callback(setattr, self, "_current", None)
            for layer in layers:
                undo.enter_context(layer.register_forward_pre_hook(self._shorten))
                undo.enter_context(layer.register_forward_hook(self._complete))
            yield

    def distinct_rows(self, tensor: Tensor) -> int | None:
        """If a served layer has just returned this very tensor: its rows up to the first of the padding."""
        for made, count in self._made:
            if made() is tensor:
                return count
        return None

    def _shorten(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if is_compiling():
            return None
        self._current = None
        if len(args) != 1 or args[0].ndim != 3 or args[0].numel() == 0:
            return None
        self._current = prompt = self._identify(args[0])
        # A hook cannot skip a layer, so one that is already known gets a single row.
        return (args[0][:, : 1 if layer in prompt.outputs else prompt.rows.shape[1]].contiguous(),)

    def _complete(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if is_compiling() or (prompt := self._current) is None:
            return None
        if layer in prompt.outputs:
            output = prompt.outputs[layer]
            self._savings["prompt projections reused"] += 1
        elif (
            output.nbytes + sum(kept.nbytes for prompt in self._prompts for kept in prompt.outputs.values())
            <= self._limit
        ):
            prompt.outputs[layer] = output
        count = output.shape[1]
        whole = output.index_select(1, torch.arange(prompt.length, device=output.device).clamp_max_(count - 1))
        self._made.append((weakref.ref(whole), count))
        return whole

    def _identify(self, x: Tensor) -> _Prompt:
        # Every block of one pass gets the same memory. Holding it here keeps its address from being reused.
        for seen, prompt in self._seen:
            if (seen.data_ptr(), seen.shape, seen.stride()) == (x.data_ptr(), x.shape, x.stride()):
                return prompt
        differing = (x != x[:, -1:]).any(2).any(0).nonzero()
        rows = x[:, : min(x.shape[1], int(differing[-1]) + 2) if len(differing) else 1]
        for prompt in self._prompts:
            kept = prompt.rows
            if (prompt.length, kept.dtype, kept.device) == (x.shape[1], x.dtype, x.device) and torch.equal(kept, rows):
                break
        else:
            prompt = _Prompt(rows.clone(), x.shape[1])
            self._prompts.append(prompt)
        self._seen.append((x, prompt))
        return prompt


@contextmanager
def shared_pass(layer: nn.Module, savings: Counter[str]) -> Iterator[None]:
    """Run a layer once when both halves of its batch are equal.

    The positive and the negative pass are equal until they first meet their prompts. The layer must treat batch
    items alike, and its other arguments must not have a batch of their own.
    """
    halved = False

    def halve(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal halved
        if is_compiling():
            return None
        x, *others = args
        unbatched = all(len(other) == 1 for other in others if isinstance(other, Tensor))
        halved = len(x) % 2 == 0 and unbatched and torch.equal(*x.chunk(2))
        return (x[: len(x) // 2], *others) if halved else None

    def double(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if is_compiling() or not halved:
            return None
        savings["first attentions shared"] += 1
        return torch.cat([output, output])

    with layer.register_forward_pre_hook(halve), layer.register_forward_hook(double):
        yield
