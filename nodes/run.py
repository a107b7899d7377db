"""What every node does around its own work: read the device, measure, log one line and tidy up."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import comfy.model_management as management
import torch

from ..rocm_ninodes.hardware import describe
from ..rocm_ninodes.log import logger, size_text
from ..rocm_ninodes.meter import measure
from ..rocm_ninodes.policy import policy_for

_Result = TypeVar("_Result")


class Run:
    """One run of one node."""

    def __init__(self, node: str, device: torch.device) -> None:
        self.node, self.device = node, device
        self.summary = ""
        """What ran, for the log line."""
        self.samples = False
        """Whether this is a sampler node, which speaks for the tuned model that it runs."""
        self.refresh()

    def refresh(self) -> None:
        """Read the device again, after ComfyUI has loaded or evicted models."""
        self.hardware = describe(self.device)
        self.policy = policy_for(self.hardware)

    def warn(self, message: str) -> None:
        """Tell the user that the result is not made in the usual way."""
        logger.warning("%s: %s", self.node, message)


_current: ContextVar[Run | None] = ContextVar("rocm_ninodes_run", default=None)


def current_run() -> Run | None:
    """The innermost run in progress, for the wrappers that ComfyUI calls during it."""
    return _current.get()


def perform(node: str, device: torch.device | None, work: Callable[..., _Result], /, **inputs: Any) -> _Result:
    """Call `work(run, **inputs)` as the node `node`, on ComfyUI's main device unless another is given."""
    run = Run(node, device or management.get_torch_device())
    token = _current.set(run)
    try:
        with measure(run.device) as reading:
            result = work(run, **inputs)
    finally:
        _current.reset(token)
        management.soft_empty_cache()
    logger.info(
        "%s: %s; %s policy; %.2f s; peak memory +%s",
        node,
        run.summary,
        run.policy.profile,
        reading.seconds,
        size_text(reading.peak_bytes),
    )
    return result
