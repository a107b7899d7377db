"""The raced attention, linear layers and convolutions, inside a VAE that ComfyUI's own code runs in its own dtype."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...rocm_ninodes.device.pace import Pace
from ...rocm_ninodes.operations.attention.routing import DirectCalls
from ...rocm_ninodes.operations.linear.forms import scratch_bytes
from ...rocm_ninodes.records.outcome import Aside
from ..host.execution import progress_reporter
from ..host.survey import is_compiled
from ..host.vae_structure import h3_blocks, is_h3
from ..run.fallback import optional
from ..run.operations import (
    CONVOLUTION_SCRATCH,
    NO_LINEAR_FORMS,
    convolutions_for,
    linear_forms_for,
    linear_objection,
    linear_shapes,
    note_attention,
    note_convolutions,
    note_linear_layers,
    note_uses,
    races_layers,
    router_for,
    tunes_linear_layers,
)
from ..run.running import Run


@contextmanager
def assisted(run: Run, vae: Any, latent: Tensor | None) -> Iterator[None]:
    """For one call of a plain VAE. `latent` is the input, if it is a decode."""
    model = vae.first_stage_model
    if not isinstance(model, nn.Module) or torch.is_grad_enabled():
        yield
        return
    counts = Counter[str]()
    shapes = linear_shapes(model)
    h3_latent = latent if latent is not None and latent.ndim == 5 and is_h3(model) else None
    if h3_latent is not None:
        with optional(run, "linear layers race as for a single tile"):
            _, tiles = h3_blocks(model, h3_latent)
            shapes = Counter({shape: tiles * layers for shape, layers in shapes.items()})
    router, forms = router_for(run, counts), linear_forms_for(run, counts, shapes)
    direct, convolutions = DirectCalls(router), convolutions_for(run)
    compiled = is_compiled(vae.patcher)
    assert router.fused
    with ExitStack() as stack:
        if router.fused.wanted and shapes:  # one without linear layers has a single wide head, or none
            stack.enter_context(direct.serving())
        if shapes and _may_tune_linear_layers(run, scratch_bytes(shapes, vae.vae_dtype.itemsize)):
            stack.enter_context(forms.serving())
        if races_layers(run) and not compiled and run.policy.budget > 2 * CONVOLUTION_SCRATCH:
            stack.enter_context(convolutions)
        if h3_latent is not None and not compiled:
            with optional(run, "no progress is shown"):
                stack.enter_context(_showing_progress(run, model, h3_latent))
        yield
    run.outcome.choices.clear()
    run.outcome.used.clear()
    if direct.calls:
        note_attention(run.outcome, router)
    note_linear_layers(run.outcome, forms)
    note_uses(run.outcome, counts)
    note_convolutions(run.outcome, convolutions)


def _may_tune_linear_layers(run: Run, scratch: int) -> bool:
    if not tunes_linear_layers(run):
        return False
    objection = linear_objection() if scratch < run.policy.budget / 2 else "their races would take too much memory"
    if objection and (aside := Aside(NO_LINEAR_FORMS, objection, lost=True)) not in run.outcome.aside:
        run.outcome.aside.append(aside)
    return objection is None


@contextmanager
def _showing_progress(run: Run, model: Any, latent: Tensor) -> Iterator[None]:
    """H3's decode takes minutes. Before each block, the host keeps pace with the device and meets Cancel."""
    blocks, calls = h3_blocks(model, latent)
    total = calls * len(blocks)
    weights = sum(weight.numel() for weight in blocks[0].parameters())
    report = progress_reporter()
    pace = Pace(run.device)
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
