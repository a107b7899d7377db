"""The raced attention, linear layers and convolutions, as a model in ComfyUI gets them."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management as management
import torch
from torch import nn

from ...rocm_ninodes.kernels.launch import are_wanted, kernel_mode, kernels_for
from ...rocm_ninodes.operations.attention.fused import LEAST_SCORES, SCRATCH_BYTES, FusedAttention
from ...rocm_ninodes.operations.attention.rewrites import FUSED
from ...rocm_ninodes.operations.attention.routing import DistinctRows, Router
from ...rocm_ninodes.operations.context import Context
from ...rocm_ninodes.operations.convolution.routing import Convolutions
from ...rocm_ninodes.operations.linear.forms import FUSED as FUSED_LINEAR
from ...rocm_ninodes.operations.linear.forms import Shapes
from ...rocm_ninodes.operations.linear.fused import FusedLinear
from ...rocm_ninodes.operations.linear.routing import LinearForms
from ...rocm_ninodes.records.outcome import Aside, RunOutcome, set_precision
from ...rocm_ninodes.store import store_for
from ...rocm_ninodes.tuning.tuner import Tuner
from ...rocm_ninodes.vae.plan import tilings
from ..host.foreign import home_of, swapped_in_torch
from ..host.quantized import dequantized_by_stock, has_dequantized_layout
from ..host.version import host_identity
from .running import Run

CONVOLUTION_SCRATCH = 1 << 30
"""About the most that their blocks take on a GPU."""
NO_LINEAR_FORMS = "linear layers are left as they are"
_DENSE = ("attention_pytorch", "attention_sub_quad", "attention_split", "attention_basic")


def tuner_for(run: Run, counts: Counter[str]) -> Tuner:
    """Stock's way stays unless it clearly loses."""
    checkpoint = management.throw_exception_if_processing_interrupted
    return Tuner(store_for(run.hardware), run.device, checkpoint, cautious=True, counts=counts)


def router_for(run: Run, counts: Counter[str], distinct_rows: DistinctRows | None = None) -> Router:
    """For the attention calls of one run."""
    tuner, replaced = tuner_for(run, counts), swapped_in_torch(["scaled_dot_product_attention"], alone=True)

    def is_dense(attention: Callable[..., Any]) -> bool:
        own = home_of(attention) == "comfy.ldm.modules.attention" and attention.__name__ in _DENSE
        return own and not replaced

    return Router(
        tuner, FusedAttention(run.hardware, run.device, tuner.checkpoint), is_dense, distinct_rows, host_identity()
    )


def linear_forms_for(run: Run, counts: Counter[str], shapes: Shapes) -> LinearForms:
    """For the linear layers of one run."""
    tuner = tuner_for(run, counts)
    fused = FusedLinear(run.hardware, run.device, tuner.checkpoint)
    return LinearForms(tuner, fused, shapes, dequantized_by_stock, has_dequantized_layout)


def tunes_linear_layers(run: Run) -> bool:
    """On the devices that race them, and wherever kernels are forced."""
    return races_layers(run) or (kernel_mode() == "force" and are_wanted(run.hardware))


def linear_objection() -> str | None:
    """Our forms would go round what another pack has put on torch's function."""
    return swapped_in_torch(["linear"])


def attention_scratch(run: Run, dtype: torch.dtype) -> int:
    """The most that the fused attention takes besides its result."""
    return SCRATCH_BYTES if dtype.itemsize == 2 and are_wanted(run.hardware) else 0


def races_layers(run: Run) -> bool:
    """The forms of linear layers are for AMD's GPUs, and only there does ComfyUI turn the convolution library off."""
    return run.policy.tuned or bool(torch.version.hip and run.device.type == "cuda")


def convolutions_for(run: Run, model: object = None, mixed: bool = False) -> Convolutions:
    """For the convolutions of one run. With `mixed`, fp32 operands may be rounded to fp16."""
    tuner = tuner_for(run, Counter())

    def context(dtype: torch.dtype) -> Context:
        rounds = mixed and dtype == torch.float32
        return Context(
            run.device,
            dtype,
            next(tilings(run.device.type, run.policy)),
            store=tuner.store,
            kernels=kernels_for(run.hardware, run.device, dtype, tuner.checkpoint, rounds),
            mixed=rounds,
            on_work=lambda done: tuner.checkpoint(),
        )

    return Convolutions(tuner, context, model)


def note_convolutions(outcome: RunOutcome, service: Convolutions) -> None:
    """Record how often they ran, and by which algorithms."""
    note_uses(outcome, service.tuner.counts)
    for context in service.contexts.values() if service.uses else ():
        outcome.choices.update(context.tally.algorithms)


def linear_shapes(model: object) -> Counter[tuple[int, int]]:
    """How many linear layers a model has of each shape."""
    layers: list[Any] = (
        [module for module in model.modules() if hasattr(module, "in_features")] if isinstance(model, nn.Module) else []
    )
    return Counter((layer.out_features, layer.in_features) for layer in layers if hasattr(layer, "out_features"))


def note_attention(outcome: RunOutcome, router: Router) -> None:
    """Say why the fused attention stood aside, if it did so everywhere or on a long call."""
    outcome.candidates |= {key: dict(reasons) for key, reasons in router.tuner.aside.items()}
    scores, reason, for_fp32 = router.declined
    if router.fused and router.fused.wanted and (FUSED not in router.tuner.counts or scores >= LEAST_SCORES):
        lost = for_fp32 and scores >= LEAST_SCORES and outcome.role == "sample"
        remedy = set_precision("bf16", " to regain fused attention") if lost and not outcome.warnings else None
        where = " everywhere" if FUSED in router.tuner.counts else ""
        outcome.aside.append(Aside(f"{FUSED} is not used{where}", reason, lost, remedy))


def note_linear_layers(outcome: RunOutcome, forms: LinearForms) -> None:
    """Say why fused linear stood aside, if it did so everywhere on a device that has kernels."""
    outcome.candidates |= {key: dict(reasons) for key, reasons in forms.tuner.aside.items()}
    _, reason = forms.declined
    if reason and forms.fused.wanted and FUSED_LINEAR not in forms.tuner.counts:
        outcome.aside.append(Aside(f"{FUSED_LINEAR} is not used", reason))


def note_uses(outcome: RunOutcome, counts: Mapping[str, int]) -> None:
    """Record what ran on our code, and how often."""
    outcome.choices.update(counts)
    outcome.used += counts
