"""What a capture says about things that only exist inside ComfyUI: its models, its version and its graph."""

from collections.abc import Mapping
from typing import Any

import comfy.model_patcher
import comfy.samplers
import comfy.sd
import torch
from torch import Tensor

from ...rocm_ninodes.capture.sources import upstream, without_text
from ...rocm_ninodes.workflows.building import node
from ...rocm_ninodes.workflows.twins import FORECAST, PREFIX, WIDGETS
from ..host.execution import running_node
from .life import in_force

_SAMPLES_PER_WEIGHT = 4
_MODEL_INPUTS = ("model", "vae", "upscale_model", "sampler", "noise")
_ADDED = ("cross_attn", "model_conds", "uuid")
_GUIDERS = ("BasicGuider", "CFGGuider")


def describe_object(value: Any) -> Mapping[str, object]:
    """Facts about a MODEL, a CLIP or a VAE, with a few values of each weight in place of the weights."""
    if isinstance(value, comfy.samplers.CFGGuider):  # its prompts as a guider node takes them, and never their text
        return {
            "cfg": value.cfg,
            **{
                name: [
                    [cond.get("cross_attn"), without_text({k: v for k, v in cond.items() if k not in _ADDED})]
                    for cond in conds
                ]
                for name, conds in value.original_conds.items()
            },
        }
    patcher = value.patcher if isinstance(value, comfy.sd.VAE | comfy.sd.CLIP) and hasattr(value, "patcher") else value
    if not isinstance(patcher, comfy.model_patcher.ModelPatcher):
        return {}
    return {
        "model": type(patcher.model).__name__,
        "bytes": patcher.model_size(),
        "patched weights": len(patcher.patches),
        "dtype": getattr(value, "vae_dtype", None) or patcher.model_dtype(),
        "weight sample": weight_sample(patcher),
    }


def weight_sample(patcher: Any) -> Tensor:
    """A few evenly spaced values of each stored matrix, which tell two sets of weights apart."""
    parts = [torch.zeros(0)]
    for weight in patcher.model.state_dict().values():
        if type(weight) is Tensor and weight.ndim > 1 and weight.numel() and not weight.is_meta:
            step = max(1, weight.numel() // _SAMPLES_PER_WEIGHT - 1)
            parts.append(weight.reshape(-1)[::step][:_SAMPLES_PER_WEIGHT].float().cpu())
    return torch.cat(parts)


def model_sources() -> dict[str, Any]:
    """What made the current node's models, sampler and noise in the running workflow, and the links to it."""
    current = running_node()
    prompt = current.prompt if current else {}
    inputs = current.entry.get("inputs", {}) if current and current.entry is prompt[current.key] else {}
    guider = prompt.get(inputs["guider"][0], {}) if isinstance(inputs.get("guider"), list) else {}
    if known := guider.get("class_type") in _GUIDERS:
        inputs = {**inputs, "model": guider["inputs"].get("model")}
    links = {name: inputs[name] for name in _MODEL_INPUTS if isinstance(inputs.get(name), list)}

    nodes = upstream(prompt, [link[0] for link in links.values()])
    if (setting := in_force()).on:  # a replay has no switch, so it gets the nodes that did the work
        for source in (source for source in nodes.values() if source["class_type"] in WIDGETS):
            source["class_type"] = PREFIX + source["class_type"]
    if setting.forecast and "model" in links and all(source["class_type"] != FORECAST for source in nodes.values()):
        nodes[FORECAST], links["model"] = node(FORECAST, model=links["model"], speed=setting.speed), [FORECAST, 0]
    return {"links": links, "nodes": nodes, **({"guider": guider["class_type"]} if known else {})}
