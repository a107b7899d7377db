"""A quantized text encoder that writes, a pass for every token. Its weights are read as stored, or else kept."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch

from ...rocm_ninodes.device.retries import Retry, with_retries
from ...rocm_ninodes.errors import is_out_of_memory
from ...rocm_ninodes.operations.linear.routing import LinearForms
from ...rocm_ninodes.records.outcome import Aside
from ...rocm_ninodes.sampling.weight_cache import cap
from ..host import needs
from ..host.patchers import stand_in
from ..host.quantized import remade_layers
from ..host.survey import COMPILED, is_compiled
from ..run.fallback import optional
from ..run.operations import (
    NO_LINEAR_FORMS,
    linear_forms_for,
    linear_objection,
    linear_shapes,
    note_linear_layers,
    note_uses,
    tunes_linear_layers,
)
from ..run.running import Run, perform
from .serving import ABSENCE, Serving, make_way, objection_to, weights_to_come

_TOKENS = 16
"""Those of a short text, whose passes pay for the races."""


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
        forms = serving = None
        with ExitStack() as undo:
            with optional(run, NO_LINEAR_FORMS):
                forms = self._forms(run)
                undo.enter_context(forms.serving() if forms else nullcontext())
            with optional(run, ABSENCE):
                if serving := self._serving(run, tokens, forms):
                    undo.enter_context(serving.attached())
            result = write()
        if forms:
            note_uses(run.outcome, forms.tuner.counts)
            note_linear_layers(run.outcome, forms)
        if serving:
            serving.conclude(run.outcome)
        return result

    def _forms(self, run: Run) -> LinearForms | None:
        if not tunes_linear_layers(run):
            return None
        if objection := linear_objection():
            run.outcome.aside.append(Aside(NO_LINEAR_FORMS, objection, lost=True))
            return None
        shapes = {shape: _TOKENS * count for shape, count in linear_shapes(self.cond_stage_model).items()}
        return linear_forms_for(run, Counter(), shapes)

    def _serving(self, run: Run, tokens: Any, forms: LinearForms | None) -> Serving | None:
        patcher = self.patcher
        if not cap() or patcher.is_dynamic():
            return None
        if objection := COMPILED if is_compiled(patcher) else objection_to(patcher, patcher.model_options):
            run.outcome.aside.append(Aside(ABSENCE, objection, lost=True))
            return None
        self.load_model(tokens)
        estimate = getattr(self.cond_stage_model, "memory_estimation_function", lambda tokens, device: 0)
        reserve = estimate(tokens, device=patcher.load_device) + management.minimum_inference_memory()
        dtype = torch.bfloat16 if management.should_use_bf16(patcher.load_device) else torch.float32
        # A layer that runs only once, as a picture's encoder does, is not worth its memory.
        return Serving(patcher, dtype, reserve + weights_to_come([patcher]), forms, patience=1)


def tune_clip(clip: Any) -> Any:
    """Anything but a plain CLIP that can write, and has such weights, is handed on as it is."""
    if needs.KEPT_WEIGHTS.lack or type(clip) is not comfy.sd.CLIP or vars(clip).keys() & {"generate", "clone"}:
        return clip
    writes = any(hasattr(module, "sample_token") for module in clip.cond_stage_model.modules())
    gains = writes and remade_layers(clip.cond_stage_model)
    return stand_in(clip, TunedCLIP) if gains else clip
