"""A text encoder that keeps its dequantized weights while it writes, which takes a pass for every token."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch

from ...rocm_ninodes.device.retries import Retry, with_retries
from ...rocm_ninodes.errors import is_out_of_memory
from ...rocm_ninodes.records.outcome import Aside
from ...rocm_ninodes.sampling.weight_cache import cap
from ..host import needs
from ..host.patchers import stand_in
from ..host.quantized import remade_layers
from ..host.survey import COMPILED, is_compiled
from ..run.fallback import optional
from ..run.running import Run, perform
from .serving import ABSENCE, Serving, make_way, objection_to, weights_to_come


class TunedCLIP(comfy.sd.CLIP):
    """It stands in for a plain one. Encoding a prompt is a single pass, and stays stock's."""

    def clone(self, *args: Any, **options: Any) -> Any:
        """As stock's, such as for a LoRA."""
        return tune_clip(super().clone(*args, **options))

    def generate(self, tokens: Any, *args: Any, **options: Any) -> Any:
        """As stock's."""
        write = partial(super().generate, tokens, *args, **options)
        written = []

        def work(run: Run) -> None:  # it returns nothing, because a capture holds no text
            run.outcome.work = "text written"
            without_them = Retry[Any](lambda error: is_out_of_memory(error) and make_way([self.patcher]))
            written.append(with_retries(partial(self._write, run, tokens), write, [without_them]))

        perform("NinodesCLIPLoader.generate", "write", self.patcher.load_device, work)
        return written[0]

    def _write(self, run: Run, tokens: Any, write: Callable[[], Any]) -> Any:
        serving = None
        with ExitStack() as undo:
            with optional(run, ABSENCE):
                if serving := self._serving(run, tokens):
                    undo.enter_context(serving.attached())
            result = write()
        if serving:
            serving.conclude(run.outcome)
        return result

    def _serving(self, run: Run, tokens: Any) -> Serving | None:
        patcher = self.patcher
        if objection := COMPILED if is_compiled(patcher) else objection_to(patcher, patcher.model_options):
            run.outcome.aside.append(Aside(ABSENCE, objection, lost=True))
            return None
        self.load_model(tokens)
        estimate = getattr(self.cond_stage_model, "memory_estimation_function", lambda tokens, device: 0)
        reserve = estimate(tokens, device=patcher.load_device) + management.minimum_inference_memory()
        dtype = torch.bfloat16 if management.should_use_bf16(patcher.load_device) else torch.float32
        # A layer that runs only once, as a picture's encoder does, is not worth its memory.
        return Serving(patcher, dtype, reserve + weights_to_come([patcher]), patience=1)


def tune_clip(clip: Any) -> Any:
    """Anything but a plain CLIP that can write, and has such weights, is handed on as it is."""
    if needs.KEPT_WEIGHTS.lack or type(clip) is not comfy.sd.CLIP or vars(clip).keys() & {"generate", "clone"}:
        return clip
    writes = any(hasattr(module, "sample_token") for module in clip.cond_stage_model.modules())
    gains = writes and cap() and not clip.patcher.is_dynamic() and remade_layers(clip.cond_stage_model)
    return stand_in(clip, TunedCLIP) if gains else clip
