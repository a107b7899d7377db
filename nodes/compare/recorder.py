"""What the instruments in a prompt report to, and the one way in which a node is timed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import comfy.model_management as management
from PIL import Image
from torch import Tensor

from ...rocm_ninodes.device.meter import Reading
from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.hardware import synchronize
from ..host.execution import Execution

ENDED = "This comparison has ended. Start Compare with stock again."


class Recorder(Protocol):
    """A comparison in the editor, or one run of `bench`."""

    def look(self, stage: str, model: Any) -> Any:
        """Note a model that the node `stage` takes, and return the one to give it."""

    def keep(self, run: int, index: int, values: Sequence[Any]) -> None:
        """Take what one of the kept links carries."""


RECORDERS: dict[str, Recorder] = {}
"""By the id that their prompts carry, the oldest first."""


def recorder_of(comparison: str) -> Recorder:
    """The recorder of a comparison that has begun and not ended."""
    if (recorder := RECORDERS.get(comparison)) is None:
        raise NinodesError(ENDED)
    return recorder


class Timer:
    """Runs each node of an execution, stock's too, within `gauge(key)`, and puts what that has read in `readings`."""

    def __init__(
        self,
        execution: Execution,
        gauge: Callable[[str], AbstractContextManager[Reading]],
        readings: dict[str, Reading],
    ) -> None:
        self._gauge = gauge
        self._readings = readings
        self._measuring = ExitStack()
        self._current: tuple[str, Reading] | None = None
        execution.listen("rocm_ninodes_compare", self._start, self._finish)

    def _start(self, key: str) -> None:
        self.stop()  # a node with a lazy input starts again when it has that
        synchronize(management.get_torch_device())
        self._current = key, self._measuring.enter_context(self._gauge(key))

    def _finish(self, key: str) -> None:
        if (current := self._current) is not None and current[0] == key:
            self.stop()
            self._readings[key] = current[1]

    def stop(self) -> None:
        """Leave the gauge. After an error or Cancel no node ends, so its owner calls this."""
        self._current = None
        self._measuring.close()


def image_of(picture: Tensor) -> Image.Image:
    """`[H, W, C]` of 0 to 1, as it would be saved."""
    levels = picture.float().nan_to_num().clamp(0, 1).mul(255).round().byte().cpu()
    return Image.fromarray((levels[..., :3] if levels.shape[-1] >= 3 else levels[..., 0]).contiguous().numpy())
