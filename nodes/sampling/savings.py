"""Attaching the exact work savings to one sampling run, where nothing else in the graph makes them unsafe."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_management as management
import torch
from comfy.ldm.wan import model as wan
from torch import nn

from ...rocm_ninodes.sampling.attention import AttentionOverride
from ...rocm_ninodes.sampling.prompt import PromptMemo, shared_pass
from ...rocm_ninodes.store import store_for
from ..run import Run

_OVERRIDE = "optimized_attention_override"
_MEMO_SHARE = 0.05
"""Of the memory budget, for a prompt's projections."""


@contextmanager
def savings_attached(run: Run, guider: Any, notes: list[str]) -> Iterator[None]:
    """For the length of a block. `notes` gets what was saved, and why anything stood aside."""
    if reason := _untouchable(guider):
        notes.append(f"no savings, because {reason}")
        yield
        return

    savings: Counter[str] = Counter()
    options = guider.model_options["transformer_options"]  # the run's own copy
    denoiser, previous = guider.model_patcher.model.diffusion_model, options.get(_OVERRIDE)
    override = AttentionOverride(
        store_for(run.hardware), savings, previous, checkpoint=management.throw_exception_if_processing_interrupted
    )
    with ExitStack() as undo:
        if isinstance(denoiser, wan.WanModel):
            if reason := _changes_prompt_work(guider):
                notes.append(f"prompt work is not reused, because {reason}")
            else:
                override.memo = PromptMemo(int(_MEMO_SHARE * run.policy.budget), savings)
                undo.enter_context(override.memo.attached(_prompt_layers(denoiser)))
                first = denoiser.blocks[0].self_attn
                if type(first) is wan.WanSelfAttention and previous is None and not _has_patches(guider):
                    undo.enter_context(shared_pass(first, savings))

        if any(getattr(getattr(part, "comfy_attention", None), "function", None) for part in _modules(denoiser)):
            notes.append("the checkpoint's own attention is kept")  # an override would bypass it
        else:
            options[_OVERRIDE] = override
            undo.callback(_restore_override, options, previous)
        yield
    notes.extend(f"{name} x{count}" for name, count in sorted(savings.items()))


def _restore_override(options: dict[str, Any], previous: object) -> None:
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


def _has_patches(guider: Any) -> bool:
    """Whether a patch might treat the positive and the negative pass differently inside attention."""
    in_conds = any("gligen" in cond for conds in guider.conds.values() for cond in conds)
    return in_conds or bool(guider.model_options["transformer_options"].get("patches"))


def _prompt_layers(denoiser: nn.Module) -> list[nn.Module]:
    embedding = getattr(denoiser, "text_embedding", None)
    layers: list[nn.Module] = [embedding] if type(embedding) is nn.Sequential else []
    for module in denoiser.modules():
        if type(module) in (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention):
            layers += [layer for name, layer in module.named_children() if name in ("k", "v", "k_img", "v_img")]
    return layers


def _modules(denoiser: object) -> Iterator[nn.Module]:
    return denoiser.modules() if isinstance(denoiser, nn.Module) else iter(())
