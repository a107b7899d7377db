"""Layers in time, over a clip that arrives a few frames at a time. Each layer carries the frames it still needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..operations.convolution.description import CAUSAL, Activation, Padding
from .conv3x3 import conv3x3
from .layers import conv_in_time
from .workspace import Workspace


@dataclass(frozen=True)
class Stream:
    """A chunk's place in its clip. With `first`, the clip's first frame is a chunk of its own."""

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

    def chunks(self, name: str, x: Tensor, growth: int, channels: int) -> Iterator[tuple["Stream", Tensor]]:
        """`x` in parts for an upsampling that makes `channels` of a pixel, and `growth` frames of one."""
        size = max(1, self.ws.tiling.chunk(x.shape[1] * x.shape[2] * channels // growth) // growth)
        if len(x) > size or (self.first and len(x) > 1):
            x = self.hold(f"waiting {name}", x)
        return ((part, frames) for part, (frames,) in self.split(size, x))

    def conv(
        self,
        name: str,
        x: Tensor,
        *,
        before: Activation | None = None,
        add_to: Tensor | None = None,
        padding: Padding = CAUSAL,
    ) -> Tensor:
        """A 3x3x3 convolution, `[T, H, W, C] -> [T, H, W, K]`.

        One that looks ahead gives each frame that much later, and the rest with the last chunk. See `delay`.
        """
        past = self._past(name)
        history, future = padding.around(past, x, self.last)
        out = conv3x3(self.ws, name, x, before=before, add_to=add_to, history=history, future=future, padding=padding)
        self._carry(name, [*past, *x][-2:])
        return out

    def delay(self, name: str, x: Tensor, frames: int, *keep: Tensor) -> Tensor:
        """`x` as late as it comes out of convolutions that look `frames` ahead in all, in a slot apart from `keep`."""
        queue = [*self._past(name), *x]
        due = len(queue) if self.last else max(0, len(queue) - frames)
        out = self._copy(queue[:due], self.ws.spare((due, *x.shape[1:]), x, *keep))
        self._carry(name, queue[due:], frames)
        return out

    def double_frames(self, name: str, x: Tensor) -> Tensor:
        """`[T, H, W, C] -> [2T, H, W, C]`. The clip's first frame passes by, and later frames do not read it."""
        if self.first:
            return x
        frames = [*self._past(name), *x]
        padded = [None, None, *frames][-len(x) - 2 :]
        out = self.ws.spare((2 * len(x), *x.shape[1:]), x)
        conv_in_time(self.ws, name, [padded[at : at + 3] for at in range(len(x))], out.unflatten(0, (-1, 2)))
        self._carry(name, frames[-2:])
        return out

    def halve_frames(self, name: str, x: Tensor) -> Tensor:
        """`[2T, H, W, C] -> [T, H, W, C]`. The clip's first frame passes by."""
        frames, out = [*self._past(name), *x], x
        if not self.first:
            out = self.ws.spare((len(x) // 2, *x.shape[1:]), x)
            conv_in_time(self.ws, name, [frames[at : at + 3] for at in range(0, len(x), 2)], out.unsqueeze(1))
        self._carry(name, frames[-1:], 1)
        return out

    def hold(self, slot: str, x: Tensor) -> Tensor:
        """A copy of `x` that later layers leave alone."""
        out = self.ws.buffers.get(slot, x.shape)
        self.ws.perform(lambda: out.copy_(x))
        return out

    def _past(self, name: str) -> list[Tensor]:
        return list(self.carried.get(name, ()))

    def _carry(self, name: str, frames: Sequence[Tensor], most: int = 2) -> None:
        if frames and not self.last:
            # The frames may lie in that slot already. They only move toward its start, so none is overwritten.
            room = self.ws.buffers.get(f"carried {name}", (most, *frames[0].shape))
            self.carried[name] = self._copy(frames, room[most - len(frames) :])

    def _copy(self, frames: Sequence[Tensor], out: Tensor) -> Tensor:
        self.ws.perform(lambda: [target.copy_(frame) for target, frame in zip(out, frames, strict=True)])
        return out
