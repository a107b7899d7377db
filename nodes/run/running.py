"""What every node does around its own work: read the device, measure, log one line, capture, and tidy up."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any, TypeVar

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.capture.sources import without_text
from ...rocm_ninodes.capture.writer import is_capturing, write_capture
from ...rocm_ninodes.device.meter import Reading, measure
from ...rocm_ninodes.device.tuning_time import tuning_seconds
from ...rocm_ninodes.hardware import Hardware, describe
from ...rocm_ninodes.log import logger
from ...rocm_ninodes.policy import Policy, policy_for
from ...rocm_ninodes.records.journal import journal
from ...rocm_ninodes.records.outcome import STOCK, Advice, Role, RunOutcome
from ...rocm_ninodes.text import printable
from ..host.server import notify
from ..host.version import host_version
from . import history, life
from .recording import describe_object, model_sources

_Result = TypeVar("_Result")
Computation = Callable[[], tuple[dict[str, Any], Mapping[str, Tensor]] | None]
"""Gives what a replay needs to repeat the engine's work, and the weights, if it can be repeated."""

RECENT: deque[RunOutcome] = deque(maxlen=12)
"""Of the latest runs that ended well."""


class Run:
    """One run of one node."""

    hardware: Hardware
    policy: Policy

    def __init__(self, node: str, role: Role, device: torch.device) -> None:
        self.node = node
        self.device = device
        self.outcome = RunOutcome(node, role, parent.node if (parent := current_run()) else "")
        self.tuning_before = tuning_seconds()
        self.plan: object = None
        self.computation: Computation | None = None

    def refresh(self, hardware: Hardware | None = None) -> None:
        """Read the device, at the start and again after ComfyUI has loaded or evicted models."""
        self.hardware = hardware or describe(self.device)
        self.policy = policy_for(self.hardware)
        self.outcome.profile = self.policy.profile

    def leave_to_stock(self, work: str, reason: str) -> None:
        """Record that stock's code does this run's work, and why."""
        self.outcome.route = STOCK
        self.outcome.work = work
        self.outcome.reason = reason

    def warn(self, message: str, advice: Advice | None = None) -> None:
        """Tell the user that the result is not made in the usual way. The Report node passes on the `advice`."""
        self.outcome.advice += filter(None, [advice])
        self.outcome.warnings.append(message)
        logger.warning("%s: %s", self.node, printable(message))
        self.tell(message, warning=True)

    def tell(self, message: str, *, warning: bool = False) -> None:
        """Show a message in ComfyUI's window."""
        notify({"node": self.node.partition(".")[0], "text": message, "warning": warning})


_current: ContextVar[Run | None] = ContextVar("rocm_ninodes_run", default=None)


def current_run() -> Run | None:
    """The innermost run in progress, for the wrappers that ComfyUI calls during it."""
    return _current.get()


def perform(
    node: str, role: Role, device: torch.device | None, work: Callable[..., _Result], /, **inputs: Any
) -> _Result:
    """Call `work(run, **inputs)` as the node `node`, on ComfyUI's main device unless another is given."""
    life.watched()
    run = Run(node, role, device or management.get_torch_device())
    reading = Reading()
    token = _current.set(run)
    try:
        with journal() if is_capturing() else nullcontext() as decisions:
            try:
                with measure(run.device) as reading:
                    run.refresh()
                    result = work(run, **inputs)
                if role in ("decode", "encode"):
                    run.outcome.size = _size_of(inputs, result)
            except management.InterruptProcessingException:
                raise
            except Exception as error:
                failure = {"type": type(error).__name__, "message": str(error)}
                _conclude(run, reading, decisions, inputs=inputs, output=None, error=failure)
                raise
            _conclude(run, reading, decisions, inputs=inputs, output=result, error=None)
    finally:
        _current.reset(token)
        run.computation = None
        management.soft_empty_cache()

    RECENT.append(run.outcome)
    history.record(run.outcome, life.in_force())
    logger.info("%s", printable(run.outcome.line))
    return result


def _size_of(inputs: Mapping[str, Any], result: Any) -> list[int]:
    """As `RunOutcome.size`, from pixels of `[B, T, H, W, C]` or `[B*T, H, W, C]` and their latent, or empty."""
    if "pixels" in inputs:
        pixels, latent = inputs["pixels"], result
    else:
        pixels, latent = result, inputs.get("samples", inputs.get("latent"))
    latent = latent.get("samples") if isinstance(latent, dict) else latent
    if not (isinstance(pixels, Tensor) and pixels.ndim in (4, 5) and pixels.shape[-1] <= 4):
        return []
    count, (height, width) = math.prod(pixels.shape[:-3]), pixels.shape[-3:-1]
    clips = max(1, int(getattr(latent, "shape", [count])[0]))
    return [clips, max(1, count // clips), width, height]


def _conclude(run: Run, reading: Reading, decisions: list[dict[str, Any]] | None, **fields: Any) -> None:
    run.outcome.seconds = reading.seconds
    run.outcome.tuning_seconds = tuning_seconds() - run.tuning_before
    run.outcome.peak_bytes = reading.peak_bytes

    def collect() -> tuple[dict[str, Any], Mapping[str, Tensor] | None]:
        computation, weights = (run.computation and run.computation()) or (None, None)
        context = {name: getattr(run, name, None) for name in ("node", "hardware", "policy", "plan")}
        context |= {"summary": run.outcome.summary, "outcome": asdict(run.outcome)}
        costs = {"seconds": reading.seconds, "peak_bytes": reading.peak_bytes}
        origin = {"versions": {"comfyui": host_version()}, "sources": model_sources()}
        inputs = {name: without_text(value) for name, value in fields["inputs"].items()}
        context |= {"inputs": inputs, "output": without_text(fields["output"]), "error": fields["error"]}
        return {**context, **costs, **origin, "decisions": decisions, "computation": computation}, weights

    if decisions is not None:
        write_capture(collect, describe_object)
