"""The raced attention, linear layers and convolutions, inside a VAE that ComfyUI's own code runs in its own dtype."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...rocm_ninodes.device.pace import Pace
from ...rocm_ninodes.operations.attention.routing import DirectCalls
from ...rocm_ninodes.operations.linear import LinearForms, scratch_bytes
from .. import host
from ..foreign import home_of, is_compiled
from ..layers import (
    CONVOLUTION_SCRATCH,
    convolutions_for,
    linear_shapes,
    note_attention,
    note_convolutions,
    note_uses,
    races_layers,
    router_for,
    tuner_for,
)
from ..run import Run


@contextmanager
def assisted(run: Run, vae: Any, latent: Tensor | None) -> Iterator[None]:
    """For one call of a plain VAE. `latent` is the input, if it is a decode."""
    model = vae.first_stage_model
    if not isinstance(model, nn.Module) or torch.is_grad_enabled() or is_compiled(vae.patcher):
        yield
        return
    counts, shapes = Counter[str](), linear_shapes(model)
    router, forms = router_for(run, counts), LinearForms(tuner_for(run, counts), shapes, keep=False)
    direct, convolutions = DirectCalls(router), convolutions_for(run)
    assert router.fused
    with ExitStack() as stack:
        if router.fused.wanted and shapes:  # one without linear layers has a single wide head, or none
            stack.enter_context(direct)
        if races_layers(run) and 0 < scratch_bytes(shapes, vae.vae_dtype.itemsize) < run.policy.budget / 2:
            stack.enter_context(forms)
        if races_layers(run) and run.policy.budget > 2 * CONVOLUTION_SCRATCH:
            stack.enter_context(convolutions)
        if latent is not None and latent.ndim == 5 and is_h3(model):
            stack.enter_context(_showing_progress(run, model, latent))
        yield
    run.outcome.choices.clear()
    run.outcome.used.clear()
    if direct.calls:
        note_attention(run.outcome, router)
    note_uses(run.outcome, counts)
    note_convolutions(run.outcome, convolutions)


def is_h3(model: Any) -> bool:
    """Whether it is MiniMax H3's VAE, whose own tiles define its output."""
    return home_of(model) == "comfy.ldm.minimax.vae"


@contextmanager
def _showing_progress(run: Run, model: Any, latent: Tensor) -> Iterator[None]:
    """H3's decode takes minutes. Before each block, the host keeps pace with the device and meets Cancel."""
    blocks = model.decoder.transformer_blocks
    chunks = math.ceil((latent.shape[2] + model.token_drop) / model.tokens_chunk_size) - (model.token_drop > 0)
    tiles = math.prod(len(model.split_tiles(edge * model.vae_ratio)[0]) for edge in latent.shape[3:])
    total = len(latent) * max(1, chunks) * tiles * len(blocks)
    weights = sum(weight.numel() for weight in blocks[0].parameters())
    report, pace = host.progress_reporter(), Pace(run.device)
    done = flops = 0

    def before_block(block: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal done, flops
        batch, tokens = args[0].shape[:2]
        report(min(1.0, done / total))
        done += batch
        flops += 2 * weights * batch * tokens
        pace.queued(flops)

    with ExitStack() as undo:
        for block in set(blocks):
            undo.enter_context(block.register_forward_pre_hook(before_block))
        yield
