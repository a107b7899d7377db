"""Trading channels for pixels and frames. Activations are `[T, H, W, C]`."""

from typing import NamedTuple

from torch import Tensor

from ..errors import UnsupportedError
from ..operations.context import Cost
from .workspace import Workspace


class Shuffle(NamedTuple):
    """A cell of `frames` by `pixels` by `pixels`, whose values are the channels of one coarse pixel."""

    frames: int
    pixels: int
    order: str = "ctyx"
    """Of those channels, outermost first: the fine pixel's channel, frame, row and column."""

    @property
    def size(self) -> int:
        """The fine pixels in a cell."""
        return self.frames * self.pixels**2

    def cells(self, fine: Tensor) -> Tensor:
        """A view of a fine clip as `[T, H, W]` of cells, each with its four axes in `order`."""
        count, height, width, _ = fine.shape
        if count % self.frames or height % self.pixels or width % self.pixels:
            raise UnsupportedError(f"{count} frames of {width}x{height} do not divide into its cells")
        split: Tensor = fine.unflatten(2, (width // self.pixels, self.pixels))
        split = split.unflatten(1, (height // self.pixels, self.pixels)).unflatten(
            0, (count // self.frames, self.frames)
        )
        return split.permute(0, 2, 4, *({"t": 1, "y": 3, "x": 5, "c": 6}[axis] for axis in self.order))

    def spread(self, ws: Workspace, x: Tensor) -> Tensor:
        """Depth to space, into an activation slot."""
        count, height, width, channels = x.shape
        out = ws.spare((count * self.frames, height * self.pixels, width * self.pixels, channels // self.size), x)
        cells = self.cells(out)
        ws.perform(lambda: cells.copy_(x.unflatten(3, cells.shape[3:])))
        return out

    def gather(self, ws: Workspace, x: Tensor, *keep: Tensor) -> Tensor:
        """Space to depth, into an activation slot that holds none of `keep`."""
        cells = self.cells(x)
        out = ws.spare((*cells.shape[:3], x.shape[3] * self.size), x, *keep)
        ws.perform(lambda: out.view(cells.shape).copy_(cells))
        return out

    def add_means(self, ws: Workspace, x: Tensor, out: Tensor) -> None:
        """A shortcut: space to depth of `x`, with neighbouring channels averaged to those of `out`."""
        cells = self.cells(x)

        def add() -> None:
            for frame, target in zip(cells, out, strict=True):
                target += frame.reshape(*target.shape, -1).mean(3)

        ws.perform(add, Cost(loose=cells[0].numel() + out[0].numel()))


def patches(size: int) -> Shuffle:
    """How LTX and WAN 2.2 pack a picture's pixels."""
    return Shuffle(1, size, "ctxy")


def twice(frame: Tensor) -> Tensor:
    """`[1, H, W, C] -> [2, H, W, C]`, as a view."""
    return frame.expand(2, -1, -1, -1)
