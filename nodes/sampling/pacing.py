"""Timing each pass of the model, without waiting for the device, to say when equal passes became slower."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch.compiler import is_compiling

from ...rocm_ninodes.records.outcome import Advice
from ...rocm_ninodes.sampling.slowdown import Pass, slowdown
from ..host.survey import WITHIN_THE_MODEL, Survey
from ..host.torch_insides import leaves_of
from ..run.running import Run
from .feature import Feature

_CAUSES = Advice(
    "To keep full speed, keep the display on and a laptop's lid open, give the machine air, and close programs that "
    "take memory. If memory has spilled, lower ROCM_NINODES_MEMORY_GB."
)


class Pacing(Feature):
    """A forecast step makes no pass, and a change of guidance makes passes of another shape or number."""

    absence = "the pace of the steps is not watched"

    def __init__(self, run: Run, guider: Any, survey: Survey, steps_done: Callable[[], int]) -> None:
        super().__init__(run, guider, survey)
        self._steps_done = steps_done
        self._passes: list[tuple[Hashable, int, Any, Any]] = []

    def concerns_model(self) -> bool:
        # A patch may give the model more work from some step on, as Deep Shrink and sparse attention do.
        patched = any(map(self.guider.model_options["transformer_options"].get, WITHIN_THE_MODEL))
        return not (patched or self.survey.may_skip or self.survey.opaque)

    @contextmanager
    def attached(self) -> Iterator[None]:
        def apply(executor: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return executor(*args, **kwargs)
            given = (
                value for value in (*args, *kwargs.values()) if not (isinstance(value, dict) and "sigmas" in value)
            )
            shapes = tuple(leaf.shape for leaf in leaves_of(list(given)) if isinstance(leaf, torch.Tensor))
            started = self._mark()
            result = executor(*args, **kwargs)
            self._passes.append(((id(executor.class_obj), shapes), self._steps_done() + 1, started, self._mark()))
            return result

        with self.wrapping(WrappersMP.APPLY_MODEL, apply):
            yield

    def _mark(self) -> Any:
        if self.run.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.run.device))
        return event

    def conclude(self) -> None:
        """The run's last check for NaN has waited for the device."""
        on_gpu = self.run.device.type == "cuda"
        passes = (
            Pass(work, step, start.elapsed_time(end) / 1000 if on_gpu else end - start)
            for work, step, start, end in self._passes
        )
        if found := slowdown(passes):
            self.run.warn(
                f"from step {found.step} on, {found.after_seconds:.0f} s into the sampling, equal steps took "
                f"{found.factor:.1f}x as long as before, which cost {found.lost_seconds:.0f} s. Known causes are a "
                "display that has turned off, heat, and memory that has spilled.",
                _CAUSES,
            )
