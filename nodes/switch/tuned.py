"""What a stock node does in a prompt that was queued with the switch on, or with forecast steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.model_base
import comfy.model_management as management
import comfy.sd
import nodes as stock
import torch

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.policy import MIXED
from ...rocm_ninodes.workflows.twins import CHECKPOINTS, LATENT_UPSCALERS, LOADERS, PREFIX, WIDGETS, WITH_A_VAE
from ..bypassed import change_to
from ..kept.text import tune_clip
from ..sampling.forecasting import with_set_forecast
from ..sampling.tuning import tune_model, with_models
from ..upscaling.tuned import tune_upscaler, upscale_latent
from ..vae.structure import is_customised
from ..vae.tuned import TunedVAE, tune, untune
from .setting import Setting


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
            if "guider" in inputs:
                undo.enter_context(with_models(inputs["guider"], partial(_tuned, setting)))
            result = method(**{key: _tuned(setting, value) for key, value in inputs.items()})
    outputs = getattr(result, "args", result)
    return (
        tuple(_tuned(setting, value) for value in outputs)
        if name in LOADERS and isinstance(outputs, Sequence)
        else result
    )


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
    outputs = stock.NODE_CLASS_MAPPINGS[PREFIX + name].execute(**inputs, **own).args
    return tuple(_as_loaded(value, setting) if isinstance(value, comfy.sd.VAE) else value for value in outputs)


def _as_loaded(vae: Any, setting: Setting) -> Any:
    """Our loaders may keep a VAE more finely than stock's do. It is saved as stock would save it."""
    if vae.first_stage_model is not None:
        dtype = management.vae_dtype(vae.device, vae.working_dtypes)
        if dtype != vae.vae_dtype:
            vae.get_sd = partial(_state_in, vae.first_stage_model, dtype)
    return untune(vae)[0] if setting.precision != "auto" else vae


def _state_in(model: torch.nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in model.state_dict().items()}


def _tuned(setting: Setting, value: Any) -> Any:
    if isinstance(getattr(value, "model", None), comfy.model_base.BaseModel) and hasattr(value, "wrappers"):
        return with_set_forecast(tune_model(value, "auto") if setting.on else value)
    if setting.on and not is_customised(value) and value.first_stage_model is not None:
        return tune(value, setting.precision)
    return tune_upscaler(tune_clip(value)) if setting.on else value
