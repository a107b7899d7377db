"""The part of a workflow that a capture keeps: enough to make a model again, and never a prompt's text."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..workflows.twins import PASS_THROUGH, PREFIX, WIDGETS, is_link

OUR_NODES = {*(PREFIX + name for name in WIDGETS), *PASS_THROUGH}
RUNNABLE = {*OUR_NODES, *WIDGETS, "LoraLoader", "LoraLoaderModelOnly", "EasyCache", "CFGNorm", "DifferentialDiffusion"}
RUNNABLE |= {f"ModelSampling{name}" for name in ("SD3", "Flux", "AuraFlow", "Discrete")}
RUNNABLE |= {
    "UpscaleModelLoader",
    "KSamplerSelect",
    "SamplerEulerAncestral",
    "SamplerLCM",
    "RandomNoise",
    "DisableNoise",
}
"""A capture comes from a stranger, so it may run only these nodes, which load and patch models or pick a method."""
_KEYWORDS = ("area", "type")
"""In a conditioning or a latent, these hold words of ComfyUI's own, such as "percentage" and "audio"."""


class Text:
    """Stands for a text that is left out. A capture describes it as it does any other object."""


def upstream(prompt: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Some nodes and those that feed them. Of one that a replay may not run, only the type is kept."""
    nodes: dict[str, Any] = {}
    waiting = list(keys)
    while waiting:
        if (key := waiting.pop()) not in nodes and key in prompt:
            kind = prompt[key]["class_type"]
            nodes[key] = {"class_type": kind, "inputs": prompt[key].get("inputs", {}) if kind in RUNNABLE else {}}
            waiting += [value[0] for value in nodes[key]["inputs"].values() if is_link(value)]
    return nodes


def without_text(value: Any, depth: int = 0) -> Any:
    """An input or output, less any text that another node has put into its conditionings and latents."""
    if isinstance(value, str | bytes) and depth:
        return Text()
    if isinstance(value, dict) and depth < 24:
        return {key: item if key in _KEYWORDS else without_text(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < 24:
        items = [without_text(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
