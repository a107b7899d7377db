"""The wrappers that bring the policy to any sampler: precision, memory headroom and guarded attempts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import comfy.model_management as management
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.latents import check_values, diagnosed
from ...rocm_ninodes.policy import dtype_name, requested_dtype
from ...rocm_ninodes.sampling.headroom import batch_factor
from ..host import needs
from ..host.patchers import Attributes, compute_dtype, computing_in
from ..host.sampling import estimated_memory, other_models
from ..run.fallback import optional
from ..run.running import Run, current_run, perform
from .attempts import KEY, Precision, sample_guarded
from .causes import Inputs
from .feature import WITHIN
from .savings import scratch_for


def tuning(model: Any, precision: str) -> Attributes:
    """What makes a patcher sample under the policy. With "auto" it keeps a precision that it was given earlier."""
    if needs.SAMPLING.lack:
        return {}
    wrappers = dict(model.wrappers)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, _sample), (WrappersMP.PREPARE_SAMPLING, _prepare)):
        # Ours goes outermost, so that a second attempt also starts other wrappers, such as EasyCache, afresh.
        others = {key: listed for key, listed in wrappers.get(kind, {}).items() if key != KEY}
        wrappers[kind] = {KEY: [wrapper], **others}
    if (dtype := requested_dtype(precision)) is None:
        return {"wrappers": wrappers}
    stocks = model.attachments.get(KEY, Precision()).stocks or dtype_name(compute_dtype(model))
    attachments = {**model.attachments, KEY: Precision(precision, stocks)}
    return {"wrappers": wrappers, "attachments": attachments, **computing_in(model, dtype)}


def check_start(latent: Tensor) -> None:
    """Raise if a run cannot start from this latent."""
    for part in latent.unbind() if latent.is_nested else [latent]:
        check_values(part, "starting latent", "Rerun the sampler or encoder that made it with precision fp32.")


def _prepare(executor: Any, model: Any, noise_shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI sizes its reserve from the batch alone, so a larger batch is the one way to ask that leaves no trace."""
    if run := current_run():
        with optional(run, "no extra memory is reserved"):
            noise_shape = _with_headroom(run, model, noise_shape, conds)
    return executor(model, noise_shape, conds, *args, **kwargs)


def _with_headroom(run: Run, model: Any, noise_shape: Sequence[int], conds: Any) -> Sequence[float]:
    scratch = scratch_for(run, model)
    if not (run.policy.tuned or scratch):
        return noise_shape
    batch, *rest = noise_shape
    full, least = zip(*(estimated_memory(model, [n * batch, *rest], conds) for n in (1, 2)), strict=True)
    extras, their_memory = other_models(model, conds)
    weights = sum(patcher.model_size() for patcher in (model, *extras))
    loaded = filter(None, management.loaded_models())  # None stands for a model that has just been dropped
    evictable = sum(other.loaded_size() for other in loaded if other.load_device == model.load_device)
    total = management.get_free_memory(model.load_device) + evictable
    spare = total - weights - their_memory - management.extra_reserved_memory()
    return [batch * batch_factor(run.policy, full, least, spare, scratch), *rest]


def _sample(
    executor: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
) -> Any:
    guider = executor.class_obj
    kwargs.update(zip(("denoise_mask", "callback", "disable_pbar", "seed", "latent_shapes"), args, strict=False))
    order = [kwargs.pop(name, None) for name in ("denoise_mask", "callback", "disable_pbar", "seed")]

    def work(run: Run, **recorded: Any) -> Tensor:
        def attempt(callback: Callable[..., None]) -> Tensor:
            result: Tensor = executor(fitting, latent, sampler, sigmas, order[0], callback, *order[2:], **kwargs)
            return result

        check_start(latent)
        layout = guider.model_patcher.get_model_object("latent_format")
        packed = len(shapes := kwargs.get("latent_shapes") or ()) > 1
        fitting = _fitting_noise(noise, latent, shapes) if packed else noise
        with (
            nullcontext()
            if packed
            else diagnosed(latent.shape, layout.latent_channels, layout.latent_dimensions, "model")
        ):
            given = Inputs(guider, guider.conds, sigmas, fitting, order[0])
            result = sample_guarded(run, given, sampler, attempt, order[1], latent)
        run.outcome.work = f"{len(sigmas) - 1} steps on {_described(shapes) if packed else list(latent.shape)}"
        return result

    if (run := current_run()) is not None and run.outcome.role == "sample" and run.node != WITHIN:
        return work(run)
    recorded = {
        "model": guider.model_patcher,
        "conds": guider.conds,
        "latent": latent,
        "sigmas": sigmas,
        "seed": order[3],
    }
    return perform(WITHIN, "sample", guider.model_patcher.load_device, work, **recorded)


def _described(shapes: Sequence[Sequence[int]]) -> str:
    return " and ".join(f"{'video' if len(shape) == 5 else 'audio'} {list(shape)}" for shape in shapes)


def _fitting_noise(noise: Tensor, latent: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """Without `add_noise`, stock's KSampler (Advanced) makes zeros for the video alone."""
    if noise.shape == latent.shape:
        return noise
    if noise.any():
        raise NinodesError(
            f"The latent holds {_described(shapes)}, but the noise does not have those parts. "
            "The node that makes the noise does not know such latents: use RandomNoise or DisableNoise."
        )
    return noise.new_zeros(latent.shape)
