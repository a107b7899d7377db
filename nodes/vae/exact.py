"""Running the engine on a host VAE. Clips are `[B, T, H, W, C]`, with T = 1 for images."""

from collections.abc import Hashable
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.errors import BudgetError, NonFiniteError, UnsupportedError
from ...rocm_ninodes.flags import strict_math
from ...rocm_ninodes.kernels.launch import kernels_for
from ...rocm_ninodes.latents import is_finite
from ...rocm_ninodes.policy import MEMORY_SHARE
from ...rocm_ninodes.store import store_for
from ...rocm_ninodes.vae.engine import Outcome, run_plan
from ...rocm_ninodes.vae.networks import family_of
from ...rocm_ninodes.vae.plan import Job, best_plan, make_plan
from .. import host
from ..run import Run
from .structure import fingerprint
from .weights import BorrowedWeights

_PROBE_EDGES = (3, 4)
"""In latent pixels. Unequal, so that swapped axes show."""
_MIXED_SHARE = 0.25
"""With less of the work on fp16 operands, what `mixed` saves is lost in the noise."""
_verdicts: dict[Hashable, str | None] = {}
"""By structure: why the engine must not run it, or None."""


def to_clip(tensor: Tensor) -> Tensor:
    """`[B, C, H, W]` or `[B, C, T, H, W]`, as the host's models take them, to `[B, T, H, W, C]`."""
    return (tensor if tensor.ndim == 5 else tensor.unsqueeze(2)).movedim(1, -1)


def from_clip(vae: Any, clip: Tensor) -> Tensor:
    """The reverse of `to_clip`, for an image or a video VAE."""
    return (clip if vae.latent_dim == 3 else clip.squeeze(1)).movedim(-1, 1)


def run_exact(
    run: Run, vae: Any, network: str, clip: Tensor, dtype: torch.dtype, tile_size: int, mixed: bool
) -> Tensor:
    """The clip through a network, with the host's pixel scaling. May raise UnsupportedError or BudgetError."""
    weights = BorrowedWeights(vae, network, dtype)
    output_dtype = vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32
    job = Job(network, weights.shapes, tuple(clip.shape), dtype, output_dtype, vae.device.type, mixed)

    # Ask for the room of the best plan, so that ComfyUI evicts other models before we settle for less.
    best = best_plan(job, run.policy, tile_size)
    wanted = (best.scratch_bytes + (best.output_bytes if run.policy.shared else 0)) / MEMORY_SHARE
    management.load_models_gpu([vae.patcher], memory_required=wanted, force_full_load=vae.disable_offload)
    run.refresh()
    plan = make_plan(job, run.policy, tile_size)

    def scaled(frames: Tensor) -> Tensor:
        process = vae.process_output if network.endswith("decode") else vae.process_input
        return to_clip(process(from_clip(vae, frames[None])))[0]

    def computation() -> tuple[dict[str, Any], BorrowedWeights] | None:
        ramp = torch.linspace(-2, 2, 9).view(1, 3, 3, 1)
        usual = ((ramp + 1) / 2).clamp(0, 1) if network.endswith("decode") else ramp * 2 - 1
        if not torch.equal(scaled(ramp.clone()), usual):
            return None  # a replay knows only the usual scaling
        fields = {"network": network, "clip": clip, "dtype": dtype, "mixed": mixed, "tile": plan.tiling.tile}
        return fields, BorrowedWeights(vae, network, torch.float32)

    with host.on_device(vae.device):
        _verify(run, vae, network)
        kernels = kernels_for(
            run.hardware, vae.device, dtype, management.throw_exception_if_processing_interrupted, mixed
        )
        run.plan, run.computation = plan, computation
        try:
            outcome = run_plan(
                plan,
                weights,
                clip,
                vae.device,
                output_device=vae.output_device,
                store=store_for(run.hardware),
                kernels=kernels,
                prepare=scaled if network.endswith("encode") else None,
                finish=scaled if network.endswith("decode") else None,
                on_progress=host.progress_reporter(),
            )
        except (RuntimeError, MemoryError) as error:
            if not host.is_out_of_memory(error):
                raise
            raise BudgetError(f"the device ran out of memory during an exact {network}") from None

    _report(run, job, plan.tiling.tile, outcome)
    return outcome.output


def _report(run: Run, job: Job, tile: int, outcome: Outcome) -> None:
    batch, frames, height, width, _ = outcome.output.shape
    told = run.outcome
    told.work = f"{'' if job.mixed else 'exact '}{job.network} to {batch * frames} x {width}x{height}"
    told.precision, told.details, told.choices = job.precision, [f"tile {tile}"], dict(outcome.algorithms)
    told.candidates = {layer: dict(reasons) for layer, reasons in outcome.aside.items()}
    if job.mixed and outcome.coarse_share < _MIXED_SHARE:
        why = "fp32 won most races, or the picture is too small to gain"
        if job.device_kind == "cpu":
            why = "it gains only on a GPU's 16-bit matrix units"
        run.warn(f"precision mixed is not faster than fp32 here, because {why}. Use fp32 for the exact picture.")


def _verify(run: Run, vae: Any, network: str) -> None:
    """Compare with the host on a tiny input, once for each structure."""
    key = (network, vae.device, fingerprint(vae, network))
    if key not in _verdicts:
        try:
            _verdicts[key] = _difference(run, vae, network)
        except NonFiniteError:
            return  # says nothing about the structure; the real run reports it
        except (RuntimeError, TypeError) as error:
            if host.is_out_of_memory(error):
                raise BudgetError("the device has no memory left") from None
            _verdicts[key] = f"a trial on {vae.device} failed: {error}"
    if _verdicts[key] is not None:
        raise UnsupportedError(_verdicts[key])


def _difference(run: Run, vae: Any, network: str) -> str | None:
    decoding, scales = network.endswith("decode"), family_of(network).scales(vae.first_stage_model.state_dict())
    shape: tuple[int, ...] = (1, 2 if scales.frames else 1, *_PROBE_EDGES, vae.latent_channels)
    if not decoding:
        shape = (1, 1 + scales.frames, *(edge * scales.pixels for edge in _PROBE_EDGES), vae.output_channels)
    clip = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(vae.vae_dtype)

    weights = BorrowedWeights(vae, network, torch.float32)
    plan = best_plan(Job(network, weights.shapes, shape, torch.float32, torch.float32, vae.device.type), run.policy)
    ours = run_plan(
        plan, weights, clip, vae.device, on_progress=lambda _: management.throw_exception_if_processing_interrupted()
    )
    if unread := sorted(set(weights) - ours.names_read):
        return f"it has a weight that the engine does not use, {unread[0]}"

    model = vae.first_stage_model
    with torch.no_grad(), strict_math():
        theirs = (model.decode if decoding else model.encode)(from_clip(vae, clip).contiguous().to(vae.device))
    theirs = to_clip(theirs).float().cpu()
    if theirs.shape != ours.output.shape:
        return f"its result on a tiny input has shape {list(theirs.shape)}, not {list(ours.output.shape)}"
    if not is_finite(theirs):
        return None  # the host overflows in its own dtype, and the structure is known
    error, size = (ours.output - theirs).abs(), theirs.abs()
    if vae.vae_dtype == torch.float32:
        same = error.max() <= 1e-3 * size.max()
    else:
        same = error.mean() <= 8 * torch.finfo(vae.vae_dtype).eps * size.mean()
    return None if same else f"its result on a tiny input differs from the engine's by {error.max():.2g}"
