"""The wrappers that bring the policy to any sampler: precision, math flags, memory headroom and the guards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.sampler_helpers as helpers
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...rocm_ninodes.device.flags import strict_math
from ...rocm_ninodes.errors import RAW_ERRORS, NinodesError, NonFiniteError, is_out_of_memory
from ...rocm_ninodes.latents import check_values, diagnosed
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.policy import dtype_name, requested_dtype
from ...rocm_ninodes.records.outcome import Advice, Steps, set_precision
from ...rocm_ninodes.sampling.headroom import batch_factor
from ...rocm_ninodes.sampling.watch import StepWatch
from .. import host
from ..foreign import survey
from ..given import Attributes, casting, holding
from ..host import compute_dtype
from ..kept.serving import make_way
from ..run import Run, current_run, perform
from .causes import Inputs, cause_of, certain_fault, likely_fault
from .feature import WITHIN, attached, models_of
from .forecasting import ForecastCheck
from .pacing import Pacing
from .savings import OwnInput, savings, scratch_for
from .skips import watching_skips

KEY = "rocm_ninodes"


class Precision(NamedTuple):
    """A precision that a user has set for a model. It is attached to the patcher, and so reaches its clones."""

    asked: str = "auto"
    stocks: str = ""
    """What the model would have computed in without it."""


def tuning(model: Any, precision: str) -> Attributes:
    """What makes a patcher sample under the policy. With "auto" it keeps a precision that it was given earlier."""
    wrappers = dict(model.wrappers)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, _sample), (WrappersMP.PREPARE_SAMPLING, _prepare)):
        # Ours goes outermost, so that a second attempt also starts other wrappers, such as EasyCache, afresh.
        others = {key: listed for key, listed in wrappers.get(kind, {}).items() if key != KEY}
        wrappers[kind] = {KEY: [wrapper], **others}
    if (dtype := requested_dtype(precision)) is None:
        return {"wrappers": wrappers}
    stocks = model.attachments.get(KEY, Precision()).stocks or dtype_name(compute_dtype(model))
    attachments = {**model.attachments, KEY: Precision(precision, stocks)}
    return {"wrappers": wrappers, "attachments": attachments, **_computing_in(model, dtype)}


def check_start(latent: Tensor) -> None:
    """Raise if a run cannot start from this latent."""
    for part in latent.unbind() if latent.is_nested else [latent]:
        check_values(part, "starting latent", "Rerun the sampler or encoder that made it with precision fp32.")


def _computing_in(model: Any, dtype: torch.dtype) -> Attributes:
    if dtype == compute_dtype(model):
        return {}
    return {**casting(model, dtype), "object_patches": {**model.object_patches, "manual_cast_dtype": dtype}}


def _prepare(executor: Any, model: Any, noise_shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI sizes its reserve from the batch alone, so a larger batch is the one way to ask that leaves no trace."""
    run = current_run()
    scratch = scratch_for(run, model) if run else 0
    if run is None or not (run.policy.tuned or scratch):
        return executor(model, noise_shape, conds, *args, **kwargs)
    batch, *rest = noise_shape
    full, least = zip(*(helpers.estimate_memory(model, [n * batch, *rest], conds) for n in (1, 2)), strict=True)

    extras, their_memory = helpers.get_additional_models(conds, model.model_dtype())
    weights = sum(patcher.model_size() for patcher in (model, *extras, *model.get_nested_additional_models()))
    loaded = filter(None, management.loaded_models())  # None stands for a model that has just been dropped
    evictable = sum(other.loaded_size() for other in loaded if other.load_device == model.load_device)
    total = management.get_free_memory(model.load_device) + evictable
    spare = total - weights - their_memory - management.extra_reserved_memory()
    return executor(
        model, [batch * batch_factor(run.policy, full, least, spare, scratch), *rest], conds, *args, **kwargs
    )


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
            result = _guarded(run, given, sampler, attempt, order[1], latent)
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


def _guarded(
    run: Run, given: Inputs, sampler: Any, attempt: Callable[..., Tensor], callback: Any, latent: Tensor
) -> Tensor:
    """Sample, with one more attempt in fp32 after a non-finite step, and one unbatched after running out of memory."""
    guider, conds, steps = given.guider, given.conds, len(given.sigmas) - 1
    model, found = guider.model_patcher, survey(guider, sampler)
    precision = model.attachments.get(KEY, Precision())
    dtype = compute_dtype(model)
    devices = [run.device] if run.device.type == "cuda" else []
    random_states = torch.get_rng_state(), [torch.cuda.get_rng_state(device) for device in devices]
    features, check, unbatched = savings(run, guider, found, latent.shape), ForecastCheck(run, guider, found), False

    def start_afresh() -> None:
        host.end_attempt()
        helpers.cleanup_models(guider.conds, getattr(guider, "loaded_models", []))
        guider.conds = {name: [dict(cond) for cond in listed] for name, listed in conds.items()}
        torch.set_rng_state(random_states[0])
        for device, random_state in zip(devices, random_states[1], strict=True):
            torch.cuda.set_rng_state(random_state, device)

    def first_step_again() -> None:
        def stop(*arguments: object) -> None:
            raise NinodesError

        start_afresh()
        attempt(stop)

    guider.conds = {name: [dict(cond) for cond in listed] for name, listed in conds.items()}
    while True:
        watch, short = StepWatch(), False
        always = [OwnInput(run, guider, found), check]
        pacing = Pacing(run, guider, found, partial(getattr, watch, "steps"))
        try:
            with (
                _for_attempt(guider, dtype, unbatched),
                strict_math() if run.policy.tuned else nullcontext(),
                attached(run, [*always, pacing, *([] if unbatched else features)]),
                watching_skips(guider, found) if found.may_skip else nullcontext() as skips,
            ):
                result = _watched(watch, attempt, callback, steps)
            break
        except NonFiniteError as error:
            if advice := _non_finite_advice(given, dtype, precision.asked, found.stateful):
                where = f"Sampling gave NaN or infinity at {error} in {dtype_name(dtype)}"
                raise NonFiniteError(f"{where}, which would decode to a black picture. {advice}") from None
            run.warn(
                f"{error} gave NaN or infinity in {dtype_name(dtype)}, so the run is redone in fp32.",
                set_precision("bf16" if dtype == torch.float16 else "fp32", ", which saves the failed attempt"),
            )
            dtype = torch.float32
        except NinodesError:
            raise
        except RAW_ERRORS as error:
            if not is_out_of_memory(error):
                if cause := cause_of(error, given, None if watch.steps or found.opaque else first_step_again):
                    raise NinodesError(cause) from error
                raise
            freed = make_way(list(models_of(guider).values()), latent.numel())
            if unbatched or found.stateful:
                raise NinodesError(_memory_advice(run, model, conds, latent, unbatched, freed)) from error
            if not freed:
                run.warn(
                    "out of memory, so other models are unloaded and the run is redone one condition at a time.",
                    Advice("Use a smaller size, batch or frame count, or an fp8 model."),
                )
                unbatched = short = True

        start_afresh()  # outside the handlers, so that the failed attempt's tensors are gone
        if short:
            management.unload_all_models()
            management.soft_empty_cache()
        for feature in features:
            feature.reset()

    outcome = run.outcome
    outcome.precision = dtype_name(dtype)
    outcome.stock_precision = precision.stocks
    outcome.steps = skips.steps(steps, found) if skips else Steps(steps, steps)
    outcome.steps.forecastable = check.forecastable
    if outcome.steps.skipped:
        outcome.details.append(f"with {outcome.steps.skipped} calls skipped by another node")
    if unbatched:
        outcome.details.append("conditions unbatched")
    return result


@contextmanager
def _for_attempt(guider: Any, dtype: torch.dtype, unbatched: bool) -> Iterator[None]:
    """Put a guider's models in the dtype and the batching that a second attempt needs."""
    changes_dtype = dtype != compute_dtype(guider.model_patcher)
    with ExitStack() as undo:
        for model in models_of(guider).values():
            if changes_dtype:
                undo.enter_context(holding(model, _computing_in(model, dtype)))
            if unbatched:  # ComfyUI batches as many conditions as the patcher's free memory allows
                undo.enter_context(holding(model, {"get_free_memory": lambda device: 0}))
        yield


def _watched(watch: StepWatch, attempt: Callable[..., Tensor], callback: Any, steps: int) -> Tensor:
    def after_step(step: int, denoised: Tensor, *others: Any) -> Any:
        watch.note(f"step {step + 1} of {steps}", denoised)
        return callback(step, denoised, *others) if callback else None

    result = attempt(after_step)
    watch.note(f"the end of step {steps}", result, wait=True)
    return result


def _non_finite_advice(given: Inputs, dtype: torch.dtype, precision: str, patched: bool) -> str | None:
    """The cause of a non-finite step and what to do, or None if the run is to be redone in fp32."""
    if fault := certain_fault(given):
        return fault
    if precision == "auto" and dtype != torch.float32 and not patched:
        return None
    fault = likely_fault(given)
    if dtype != torch.float32:
        advice = "Set precision to auto or fp32."
        if precision == "auto":
            advice = (
                "Another node's patch may keep state from that attempt, so it cannot be redone from here. "
                "Set precision to fp32, and run it again."
            )
        return f"{fault} If that is as you meant it, the precision may be too low. {advice}" if fault else advice
    suspects = "another pack's patch, " if patched else ""
    return fault or (
        f"The prompts, the latent and the sigmas are sound. Likely causes: {suspects}a damaged model file, a LoRA that "
        "is too strong or made for another model, or an extreme cfg."
    )


def _memory_advice(run: Run, model: Any, conds: Any, latent: Tensor, unbatched: bool, freed: bool) -> str:
    if freed:
        return "Sampling ran out of memory beside kept weights. Run it again: it will now do without them."
    tried = "even one condition at a time" if unbatched else "and another node's patch rules out a second try"
    estimate = helpers.estimate_memory(model, latent.shape, conds)[1]
    return (
        f"Sampling ran out of memory, {tried}. The weights take {size_text(model.model_size())}, "
        f"the latent {list(latent.shape)} needs about {size_text(estimate)} more, and the device has "
        f"{size_text(run.hardware.device_total)}. Use a smaller size, batch or frame count, or an fp8 model."
    )
