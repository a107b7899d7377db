"""The raced attention and linear layers, inside a VAE that ComfyUI's own code runs. Its arithmetic stays stock's."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ...rocm_ninodes.device.pace import Pace
from ...rocm_ninodes.sampling.linear import LinearForms, scratch_bytes
from ...rocm_ninodes.sampling.routing import DirectCalls, Router
from .. import host
from ..layers import linear_shapes, note_attention, note_savings, races_linear_layers, router_for, tuner_for
from ..run import Run
from .rewiring import Attend, attending_modules, rewired
from .tile_batches import TileBatches, decodes_in_tiles

_SPARE_SHARE = 0.08
"""Of stock's own estimate, for tiles that go together. The peak stays within 1.1 times stock's."""


@contextmanager
def assisted(run: Run, vae: Any, latent: Tensor | None) -> Iterator[None]:
    """For one call of `vae`, which is a private copy of a plain VAE. `latent` is the input, if it is a decode."""
    if not isinstance(original := vae.first_stage_model, nn.Module) or torch.is_grad_enabled():
        yield
        return
    counts, shapes = Counter[str](), linear_shapes(original)
    router, forms, tiles = router_for(run, counts), LinearForms(tuner_for(run, counts), shapes, keep=False), None
    assert router.fused
    with ExitStack() as stack:
        if attending := attending_modules(original):
            weights = sum(outputs * inputs * count for (outputs, inputs), count in shapes.items())
            vae.first_stage_model = rewired(original, _Attention(run, router, weights / len(attending)).wrap)
        if router.fused.wanted and shapes:  # one without linear layers has a single wide head, or none
            stack.enter_context(DirectCalls(router))
        if races_linear_layers(run) and 0 < scratch_bytes(shapes, vae.vae_dtype.itemsize) < run.policy.budget / 2:
            stack.enter_context(forms)
        if latent is not None and latent.ndim == 5 and decodes_in_tiles(original):
            vae.first_stage_model = copy.copy(vae.first_stage_model)
            tiles = TileBatches(vae.first_stage_model, latent, _spare(run, vae, latent), host.progress_reporter())
            stack.callback(tiles.detach)
        yield
    run.outcome.choices = dict(counts)
    if tiles and tiles.most > 1:
        run.outcome.details.append(f"{tiles.most} tiles at a time")
    if attending:  # of a VAE with one wide head, there is nothing to say
        note_attention(run.outcome, router)
    note_savings(run.outcome, router.tuner.saved | forms.tuner.saved)


class _Attention:
    """A transformer's layers come by here, so this is also where the host waits for the device, and meets Cancel."""

    def __init__(self, run: Run, router: Router, weights: float) -> None:
        """`weights` are those of the linear layers that go with one call."""
        self._options = {"optimized_attention_override": router.override()}
        self._weights, self._pace, self._queued = weights, Pace(run.device), 0.0

    def wrap(self, attention: Attend) -> Attend:
        def attend(q: Any, *args: Any, **options: Any) -> Tensor:
            if isinstance(q, Tensor) and q.ndim > 2:
                self._queued += 2 * self._weights * len(q) * q.shape[-2]
                self._pace.queued(self._queued)
            management.throw_exception_if_processing_interrupted()
            own = options.pop("transformer_options", None) or {}
            return attention(q, *args, transformer_options={**self._options, **own}, **options)

        return attend


def _spare(run: Run, vae: Any, latent: Tensor) -> float:
    """A CPU gains nothing from a batch."""
    estimate: float = vae.memory_used_decode(latent.shape, vae.vae_dtype)
    return max(0, min(_SPARE_SHARE * estimate, run.policy.budget - estimate)) if run.device.type == "cuda" else 0
