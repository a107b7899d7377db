"""The exact work savings. Each stands aside where something else in the graph makes it unsafe."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import comfy.model_management as management
import torch
from comfy.ldm.wan import model as wan
from torch import nn

from ...rocm_ninodes.sampling.attention import AttentionOverride
from ...rocm_ninodes.sampling.prompt import PromptMemo, shared_pass
from ...rocm_ninodes.store import store_for
from ..run import Run
from .feature import Feature

_OVERRIDE = "optimized_attention_override"
_MEMO_SHARE = 0.05
"""Of the memory budget, for a prompt's projections."""


def savings(run: Run, guider: Any) -> list[Feature]:
    """For one run."""
    prompts = PromptReuse(run, guider)
    return [prompts, SharedPass(run, guider), AttentionRewrites(run, guider, prompts.memo)]


class PromptReuse(Feature):
    """WAN's prompt keys and values, made once."""

    absence = "prompt work is not reused"

    def __init__(self, run: Run, guider: Any) -> None:
        super().__init__(run, guider)
        self.memo = PromptMemo(int(_MEMO_SHARE * run.policy.budget), self.counts)

    def concerns_model(self) -> bool:
        return isinstance(self.denoiser, wan.WanModel)

    def objection(self) -> str | None:
        return _untouchable(self.guider) or _changes_prompt_work(self.guider)

    def attached(self) -> AbstractContextManager[object]:
        return self.memo.attached(_prompt_layers(self.denoiser))


class SharedPass(Feature):
    """WAN's first self-attention, once for the positive and the negative pass."""

    absence = "the first attention is not shared"

    def concerns_model(self) -> bool:
        return (
            isinstance(self.denoiser, wan.WanModel) and type(self.denoiser.blocks[0].self_attn) is wan.WanSelfAttention
        )

    def objection(self) -> str | None:
        options = self.guider.model_options["transformer_options"]
        in_conds = any("gligen" in cond for conds in self.guider.conds.values() for cond in conds)
        if in_conds or options.get("patches") or options.get(_OVERRIDE):
            return "a patch might treat the two passes differently"
        return _untouchable(self.guider) or _changes_prompt_work(self.guider)

    def attached(self) -> AbstractContextManager[object]:
        return shared_pass(self.denoiser.blocks[0].self_attn, self.counts)


class AttentionRewrites(Feature):
    """The raced forms of an attention call, behind any override that is there already."""

    absence = "attention is left as it is"

    def __init__(self, run: Run, guider: Any, memo: PromptMemo) -> None:
        super().__init__(run, guider)
        self._memo = memo

    def objection(self) -> str | None:
        if any(getattr(getattr(part, "comfy_attention", None), "function", None) for part in _modules(self.denoiser)):
            return "the checkpoint chooses its own"  # an override would bypass it
        return _untouchable(self.guider)

    @contextmanager
    def attached(self) -> Iterator[None]:
        options = self.guider.model_options["transformer_options"]  # the run's own copy
        previous, checkpoint = options.get(_OVERRIDE), management.throw_exception_if_processing_interrupted
        options[_OVERRIDE] = AttentionOverride(
            store_for(self.run.hardware), self.counts, previous, self._memo, checkpoint
        )
        try:
            yield
        finally:
            options.pop(_OVERRIDE)
            if previous is not None:
                options[_OVERRIDE] = previous


def _untouchable(guider: Any) -> str | None:
    if "torch_compile_kwargs" in guider.model_options:
        return "the model is compiled"
    if guider.model_patcher.get_additional_models_with_key("multigpu"):
        return "the model runs on several GPUs"
    return "gradients are on" if torch.is_grad_enabled() else None


def _changes_prompt_work(guider: Any) -> str | None:
    """Why the same prompt might not give the same projections at every step."""
    patcher, options = guider.model_patcher, guider.model_options
    hooked = any(cond.get("hooks") for conds in guider.conds.values() for cond in conds)
    if hooked or patcher.forced_hooks or patcher.weight_wrapper_patches or patcher.injections:
        return "hooks can change the weights between steps"
    wrapped = "model_function_wrapper" in options or options["transformer_options"].get("patches_replace")
    if wrapped or any(key.startswith("diffusion_model") for key in patcher.object_patches):
        return "another node has replaced a part of the model"
    for name, module in patcher.model.diffusion_model.named_modules(prefix="diffusion_model"):
        # What the previous run's clone has patched is undone when this one loads.
        own = None if f"{name}.forward" in patcher.object_patches_backup else vars(module).get("forward")
        replaced = own is not None and getattr(own, "__func__", None) is not type(module).forward
        if replaced or module._forward_hooks or module._forward_pre_hooks:
            return "another pack has patched the model's layers"
    return None


def _prompt_layers(denoiser: nn.Module) -> list[nn.Module]:
    embedding = getattr(denoiser, "text_embedding", None)
    layers: list[nn.Module] = [embedding] if type(embedding) is nn.Sequential else []
    for module in denoiser.modules():
        if type(module) in (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention):
            layers += [layer for name, layer in module.named_children() if name in ("k", "v", "k_img", "v_img")]
    return layers


def _modules(denoiser: object) -> Iterator[nn.Module]:
    return denoiser.modules() if isinstance(denoiser, nn.Module) else iter(())
