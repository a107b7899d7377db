"""What a stock node does in a prompt that was queued with the switch on, or with forecast steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import comfy.model_base
import comfy.model_management as management
import comfy.samplers
import nodes as stock

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.policy import MIXED
from ...rocm_ninodes.workflows.twins import CHECKPOINTS, LATENT_UPSCALERS, LOADERS, PREFIX, WIDGETS, WITH_A_VAE
from ..host.bypassed import change_to, may_be_shared
from ..host.patchers import holding, stand_in
from ..host.vae_structure import is_customised
from ..kept.text import tune_clip
from ..sampling.feature import models_of
from ..sampling.forecasting import set_forecasting
from ..sampling.models import tuned_for_a_run
from ..sampling.wrappers import tuning
from ..setting import Setting
from ..upscaling.stand_ins import tune_upscaler, upscale_latent
from ..vae.tuned import TunedVAE, tune, tuned_kind


def run(name: str, setting: Setting, method: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """As the node's twin if that can stand in, and otherwise as its own `method`, on tuned inputs."""
    if name in LATENT_UPSCALERS:
        return upscale_latent(name, method, inputs)
    objection = _twin_objection(name) if setting.on and name in WIDGETS else ""
    if objection is None:
        result = _as_twin(name, setting, inputs)
    else:
        if objection:
            logger.info("The switch runs stock's %s on a tuned model or VAE, because %s.", name, objection)
        with ExitStack() as undo:
            result = method(**{key: _for_a_run(undo, setting, value) for key, value in inputs.items()})
    outputs = getattr(result, "args", result)
    if name in LOADERS and isinstance(outputs, Sequence):
        return tuple(_to_hand_on(name, setting, value) for value in outputs)
    return result


def _twin_objection(name: str) -> str | None:
    twin, node = stock.NODE_CLASS_MAPPINGS[PREFIX + name], stock.NODE_CLASS_MAPPINGS[name]
    if change := change_to(name):
        return change
    ours, theirs = ({*kind["required"], *kind.get("optional", ())} for kind in (twin.INPUT_TYPES(), node.INPUT_TYPES()))
    covers = theirs <= ours and list(twin.RETURN_TYPES) == list(node.RETURN_TYPES)
    return None if covers else "this ComfyUI's node has an input or an output that its ROCm twin lacks"


def _as_twin(name: str, setting: Setting, inputs: dict[str, Any]) -> tuple[Any, ...]:
    precision = setting.precision if name in WITH_A_VAE else "auto"
    if isinstance(inputs.get("vae"), TunedVAE):  # it has the setting's precision already, or the user's own
        precision = inputs["vae"].ninodes_settings[0]
    if name in CHECKPOINTS and precision != "auto":
        precision = MIXED  # fp32 would apply to the model too
    own = {} if precision == "auto" else {"precision": precision}
    outputs: tuple[Any, ...] = stock.NODE_CLASS_MAPPINGS[PREFIX + name].execute(**inputs, **own).args
    for vae in (value for value in outputs if isinstance(value, TunedVAE) and value.first_stage_model is not None):
        vae.ninodes_settings = (setting.precision, 0)
        vae.ninodes_saved_dtype = management.vae_dtype(vae.device, vae.working_dtypes)
    return outputs


def _for_a_run(undo: ExitStack, setting: Setting, value: Any) -> Any:
    """An input, tuned until `undo` closes. Whatever the node does to it happens to the object that it was given."""
    if _is_model(value) or isinstance(value, comfy.samplers.CFGGuider):
        models = [value] if _is_model(value) else models_of(value).values()
        undo.enter_context(tuned_for_a_run(models, "auto" if setting.on else None))
        return value
    if setting.on and _is_plain_vae(value):
        undo.enter_context(holding(value, {"ninodes_settings": (setting.precision, 0)}))
        return stand_in(value, tuned_kind(value))
    return tune_upscaler(tune_clip(value)) if setting.on else value


def _to_hand_on(name: str, setting: Setting, value: Any) -> Any:
    """A loader's output, tuned for good. A new model is tuned where it is, so that no second patcher holds it."""
    if not _is_model(value):
        if setting.on and _is_plain_vae(value):
            return tune(value, setting.precision)
        return tune_upscaler(tune_clip(value)) if setting.on else value
    if reason := may_be_shared(name):
        logger.info("The switch hands on the model of %s untuned, because %s. Stock's samplers tune it.", name, reason)
        return value
    if setting.on:
        vars(value).update(tuning(value, "auto"))
    vars(value).update(set_forecasting(value))
    return value


def _is_model(value: Any) -> bool:
    return isinstance(getattr(value, "model", None), comfy.model_base.BaseModel) and hasattr(value, "wrappers")


def _is_plain_vae(value: Any) -> bool:
    return not is_customised(value) and value.first_stage_model is not None
