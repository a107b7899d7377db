"""Causal layers over a clip that arrives a few frames at a time. Each layer carries the frames it still needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .conv.blocks import conv3x3
from .conv.choice import choose_backend
from .conv.description import Activation
from .workspace import Workspace


@dataclass(frozen=True)
class Stream:
    """A chunk's place in its clip. The clip's first frame is always a chunk of its own."""

    ws: Workspace
    first: bool = True
    last: bool = True
    carried: dict[str, Tensor] = field(default_factory=dict)
    """By layer, its latest input frames. All chunks of a clip share this."""

    def split(self, size: int, *clips: Tensor) -> Iterator[tuple["Stream", Sequence[Tensor]]]:
        """The same frames of each of `clips`, at most `size` at a time, with the stream for them."""
        total = len(clips[0])
        starts = [0, *range(1 if self.first else size, total, size)]
        for start, end in zip(starts, [*starts[1:], total], strict=True):
            stream = replace(self, first=self.first and start == 0, last=self.last and end == total)
            yield stream, [clip[start:end] for clip in clips]

    def conv(self, name: str, x: Tensor, *, before: Activation | None = None, add_to: Tensor | None = None) -> Tensor:
        """A causal 3x3x3 convolution, `[T, H, W, C] -> [T, H, W, K]`."""
        out = conv3x3(self.ws, name, x, before=before, add_to=add_to, history=self._past(name))
        self._carry(name, x, 2)
        return out

    def double_frames(self, name: str, x: Tensor) -> Tensor:
        """`[T, H, W, C] -> [2T, H, W, C]`. The clip's first frame passes by, and later frames do not read it."""
        if self.first:
            return x
        out = self.ws.spare((2 * len(x), *x.shape[1:]), x)
        frames = [None, None, *self._past(name), *x][-len(x) - 2 :]
        _mix_frames(self.ws, name, [frames[at : at + 3] for at in range(len(x))], out.unflatten(0, (-1, 2)))
        self._carry(name, x, 2)
        return out

    def halve_frames(self, name: str, x: Tensor) -> Tensor:
        """`[2T, H, W, C] -> [T, H, W, C]`. The clip's first frame passes by."""
        out = x
        if not self.first:
            out = self.ws.spare((len(x) // 2, *x.shape[1:]), x)
            frames = [*self._past(name), *x]
            _mix_frames(self.ws, name, [frames[at : at + 3] for at in range(0, len(x), 2)], out.unsqueeze(1))
        self._carry(name, x, 1)
        return out

    def hold(self, slot: str, x: Tensor) -> Tensor:
        """A copy of `x` that later layers leave alone."""
        out = self.ws.buffer(slot, x.shape)
        return out if self.ws.dry else out.copy_(x)

    def _past(self, name: str) -> list[Tensor]:
        return list(self.carried.get(name, ()))

    def _carry(self, name: str, x: Tensor, count: int) -> None:
        if self.last:
            return
        frames = [*self._past(name), *x[-count:]][-count:]
        self.carried[name] = self.ws.buffer(f"carried {name}", (count, *x.shape[1:]))[-len(frames) :]
        if not self.ws.dry:
            for target, frame in zip(self.carried[name], frames, strict=True):
                target.copy_(frame)


def _mix_frames(ws: Workspace, name: str, windows: Sequence[Sequence[Tensor | None]], out: Tensor) -> None:
    """A convolution in time alone: each window of three frames (None is zeros) into its `[parts, H, W, C]`."""
    weight, bias = ws.weight(f"{name}.weight"), ws.weight(f"{name}.bias")
    _, parts, height, width, channels = out.shape
    if weight.shape != (parts * channels, channels, 3, 1, 1):
        raise UnsupportedError(f"{name} has shape {list(weight.shape)}, not 3x1x1 over {channels} channels")
    pixels = height * width
    size = min(pixels, ws.tiling.pixels(3 * channels))
    ws.buffer("ping", (size, 3 * channels))
    ws.buffer("pong", (size, len(weight)))
    if ws.dry:
        ws.reserve(size * len(weight) + 2 * weight.numel())
        ws.advance(2 * weight.numel() * pixels * len(windows))
        return
    product = choose_backend(ws, pixels * len(windows))(weight.transpose(1, 2).reshape(1, len(weight), -1, 1))
    for window, frames in zip(windows, out.flatten(2, 3), strict=True):
        for start in range(0, pixels, size):
            target = frames[:, start : start + size].transpose(0, 1)
            rows = ws.buffer("ping", (len(target), 3, channels))
            for tap, frame in enumerate(window):
                rows[:, tap] = 0 if frame is None else frame.view(pixels, channels)[start : start + size]
            result = product(rows.view(1, len(rows), 1, -1), ws.buffer("pong", (1, len(rows), 1, len(weight))))
            torch.add(result.view(target.shape), bias.view(parts, channels), out=target)
            ws.advance(2 * weight.numel() * len(rows))
