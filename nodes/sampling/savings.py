"""The exact work savings. Each stands aside where something else in the graph makes it unsafe."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import comfy.model_management as management
import torch
from comfy.patcher_extension import WrappersMP
from torch import nn
from torch.compiler import is_compiling

from ...rocm_ninodes.operations.attention.routing import UNREACHED, Declined, DirectCalls
from ...rocm_ninodes.operations.linear.forms import scratch_bytes
from ...rocm_ninodes.operations.linear.routing import LinearForms
from ...rocm_ninodes.policy import ATTENTION_MARGIN
from ...rocm_ninodes.records.outcome import Aside
from ...rocm_ninodes.sampling.prompt import PromptMemo, shared_pass
from ...rocm_ninodes.sampling.weight_cache import cap
from ..host import needs
from ..host.patchers import compute_dtype
from ..host.quantized import remade_layers
from ..host.sampling import (
    ATTENTION_OVERRIDE,
    changes_prompt_work,
    chooses_its_attention,
    estimated_memory,
    first_self_attention,
    is_wan,
    other_models,
    prompt_layers,
)
from ..host.survey import Survey
from ..host.torch_insides import with_tensors_cloned
from ..kept.serving import ABSENCE, PAGED, Serving, objection_to, weights_to_come
from ..run.fallback import optional
from ..run.operations import (
    NO_LINEAR_FORMS,
    attention_scratch,
    linear_forms_for,
    linear_objection,
    linear_shapes,
    note_attention,
    note_linear_layers,
    router_for,
    tunes_linear_layers,
)
from ..run.running import Run
from .feature import WITHIN, Feature, models_of

_MEMO_SHARE = 0.05
"""Of the memory budget, for a prompt's projections."""
_SCRATCH_SHARE = 0.1
_UNREACHED_IN_A_GRAPH = (
    "a compiled model reaches it only in fp16 or bf16, with heads of 64 or 128 channels, and with ComfyUI's PyTorch "
    "attention (--use-pytorch-cross-attention)"
)


def savings(run: Run, guider: Any, survey: Survey, shape: Sequence[int]) -> list[Feature]:
    """For one run, on a latent of this shape."""
    prompts = PromptReuse(run, guider, survey)
    attention = AttentionRewrites(run, guider, survey, prompts.memo)
    linear = LinearLayers(run, guider, survey)
    kept = KeptWeights(run, guider, survey, shape, linear)
    return [prompts, SharedPass(run, guider, survey), attention, linear, kept]


class PromptReuse(Feature):
    """WAN's prompt keys and values, made once."""

    absence = "prompt work is not reused"
    service = needs.WAN

    def __init__(self, run: Run, guider: Any, survey: Survey) -> None:
        super().__init__(run, guider, survey)
        self.memo = PromptMemo(int(_MEMO_SHARE * run.policy.budget), self.counts)

    def concerns_model(self) -> bool:
        return is_wan(self.denoiser)

    def objection(self) -> str | None:
        patcher = self.guider.model_patcher
        if patcher.is_dynamic() and patcher.patches:
            # The call that pages a weight in uses it as merged, and later calls use it as rounded again.
            return "DynamicVRAM merges the LoRA as it pages weights in, so they differ from step to step"
        return _untouchable(self.survey) or changes_prompt_work(self.guider)

    def attached(self) -> AbstractContextManager[object]:
        return self.memo.attached(prompt_layers(self.denoiser))


class SharedPass(Feature):
    """WAN's first self-attention, once for the positive and the negative pass."""

    absence = "the first attention is not shared"
    service = needs.WAN

    def concerns_model(self) -> bool:
        return is_wan(self.denoiser) and bool(needs.WAN.lack or first_self_attention(self.denoiser))

    def objection(self) -> str | None:
        options = self.guider.model_options["transformer_options"]
        in_conds = any("gligen" in cond for conds in self.guider.conds.values() for cond in conds)
        if in_conds or options.get("patches") or options.get(ATTENTION_OVERRIDE):
            return "a patch might treat the two passes differently"
        return _untouchable(self.survey) or changes_prompt_work(self.guider)

    def attached(self) -> AbstractContextManager[object]:
        return shared_pass(self.denoiser.blocks[0].self_attn, self.counts)


class Intercepting(Feature):
    """One that watches every torch function. It also works in a compiled model, as an operator of its graph."""

    def objection(self) -> str | None:
        return self.survey.out_of_reach or _in_training()

    def intercepting(self, mode: DirectCalls | LinearForms, uses: Callable[[], int]) -> AbstractContextManager[None]:
        """`uses` counts the calls in which the mode has been of use so far.

        A call of the model in which it gained nothing then runs without it, unless that would compile the model again.
        """
        idle = set()

        def apply(executor: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return executor(*args, **kwargs)
            shapes = tuple(argument.shape for argument in args if isinstance(argument, torch.Tensor))
            with nullcontext() if shapes in idle else mode.serving():
                result = executor(*args, **kwargs)
            if not uses():
                idle.add(shapes)
            return result

        return mode.serving() if self.survey.compiled else self.wrapping(WrappersMP.APPLY_MODEL, apply)


class AttentionRewrites(Intercepting):
    """The raced ways to do an attention call, behind any override that is there already."""

    absence = "attention is left as it is"
    service = needs.ATTENTION

    def __init__(self, run: Run, guider: Any, survey: Survey, memo: PromptMemo) -> None:
        super().__init__(run, guider, survey)
        self._memo = memo

    @contextmanager
    def attached(self) -> Iterator[None]:
        router = self._router = router_for(self.run, self.counts, self._memo.distinct_rows)
        options = self.guider.model_options["transformer_options"]  # the run's own copy
        direct = DirectCalls(router)
        previous = options.get(ATTENTION_OVERRIDE)
        # Without the override, dense calls still reach us through torch. A graph could outlast an override.
        if not (self.survey.compiled or chooses_its_attention(self.denoiser)):
            options[ATTENTION_OVERRIDE] = router.override(previous)
        try:
            with (
                self.intercepting(direct, lambda: direct.calls)
                if router.fused and router.fused.wanted
                else nullcontext()
            ):
                yield
        finally:
            options.pop(ATTENTION_OVERRIDE, None)
            if previous is not None:
                options[ATTENTION_OVERRIDE] = previous

    def aside(self, objection: str) -> Aside:
        return Aside(self.absence, objection, attention_scratch(self.run, compute_dtype(self.guider.model_patcher)) > 0)

    def conclude(self) -> None:
        if self.survey.compiled and self._router.declined == UNREACHED:
            self._router.declined = Declined(0, _UNREACHED_IN_A_GRAPH)
        note_attention(self.run.outcome, self._router)


class LinearLayers(Intercepting):
    """The raced forms of large linear layers."""

    absence = NO_LINEAR_FORMS
    forms: LinearForms | None = None
    """While it is attached."""

    def concerns_model(self) -> bool:
        return tunes_linear_layers(self.run) and bool(linear_shapes(self.denoiser))

    def objection(self) -> str | None:
        if linear_scratch(self.run, self.guider.model_patcher) > _SCRATCH_SHARE * self.run.hardware.device_total:
            return "their races would take too much of the device's memory"
        return super().objection() or linear_objection()

    def attached(self) -> AbstractContextManager[object]:
        self.forms = linear_forms_for(self.run, self.counts, linear_shapes(self.denoiser))
        return self.intercepting(self.forms, self.counts.total)

    def conclude(self) -> None:
        if self.forms:
            note_linear_layers(self.run.outcome, self.forms)


class KeptWeights(Feature):
    """Quantized weights, dequantized once."""

    absence = ABSENCE
    service = needs.KEPT_WEIGHTS

    def __init__(self, run: Run, guider: Any, survey: Survey, shape: Sequence[int], linear: LinearLayers) -> None:
        super().__init__(run, guider, survey)
        self._linear = linear
        self._shape = shape
        self._servings: dict[nn.Module, Serving] = {}

    def concerns_model(self) -> bool:
        patchers = models_of(self.guider).values()
        return cap() > 0 and bool(self.service.lack or any(remade_layers(patcher.model) for patcher in patchers))

    def objection(self) -> str | None:
        options = self.guider.model_options
        size = math.prod(self._shape)
        objections = (objection_to(patcher, options, size) for patcher in models_of(self.guider).values())
        return self.survey.opaque or next(filter(None, objections), None)

    def aside(self, objection: str) -> Aside:
        return Aside(self.absence, objection, lost=objection != PAGED)

    @contextmanager
    def attached(self) -> Iterator[None]:
        patchers = list(models_of(self.guider).values())
        waiting = {patcher.model: patcher for patcher in reversed(patchers)}
        self._servings = {}
        estimate = estimated_memory(self.guider.model_patcher, self._shape, self.guider.conds)[0]
        extras, their_memory = other_models(patchers[0], self.guider.conds)
        # With less than this free, ComfyUI would stop batching the positive and the negative pass.
        reserve = ATTENTION_MARGIN * estimate + their_memory + management.minimum_inference_memory()

        wary = self.survey.foreign or self.run.node == WITHIN

        def apply(executor: Any, *args: Any, **kwargs: Any) -> Any:
            model = executor.class_obj
            if is_compiling():
                pass
            elif model in self._servings:
                self._servings[model].before_next_pass()
            elif patcher := waiting.pop(model, None):
                with optional(self.run, ABSENCE):
                    coming = weights_to_come([*patchers, *extras]) + scratch_for(self.run, patcher)
                    serving = Serving(patcher, compute_dtype(patcher), reserve + coming, self._linear.forms, wary=wary)
                    undo.enter_context(serving.attached())
                    self._servings[model] = serving
            return executor(*args, **kwargs)

        with ExitStack() as undo, self.wrapping(WrappersMP.APPLY_MODEL, apply):
            yield

    def conclude(self) -> None:
        for serving in self._servings.values():
            serving.conclude(self.run.outcome)


class OwnInput(Feature):
    """In fp32 a denoiser gets the sampler's own latent, and not a cast of it. EasyCache writes into what it gets."""

    absence = "the model gets no copy of the latent"

    def concerns_model(self) -> bool:
        patcher = self.guider.model_patcher
        in_fp32 = isinstance(self.denoiser, nn.Module) and compute_dtype(patcher) == torch.float32
        return in_fp32 and not self.survey.compiled

    @contextmanager
    def attached(self) -> Iterator[None]:
        def copied(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if is_compiling():
                return args
            return *with_tensors_cloned(args[:1]), *args[1:]

        patcher = self.guider.model_patcher
        with ExitStack() as undo:
            for model in (patcher, *patcher.get_additional_models_with_key("multigpu")):
                undo.enter_context(model.model.diffusion_model.register_forward_pre_hook(copied, prepend=True))
            yield


def scratch_for(run: Run, model: Any) -> int:
    """The most memory that the savings take besides the model's own."""
    return linear_scratch(run, model) + attention_scratch(run, compute_dtype(model))


def linear_scratch(run: Run, model: Any) -> int:
    """The memory that a model's linear layers may need for their races and copies."""
    if not tunes_linear_layers(run):
        return 0
    return scratch_bytes(linear_shapes(model.model.diffusion_model), compute_dtype(model).itemsize)


def _untouchable(survey: Survey) -> str | None:
    return survey.opaque or _in_training()


def _in_training() -> str | None:
    return "gradients are on" if torch.is_grad_enabled() else None
