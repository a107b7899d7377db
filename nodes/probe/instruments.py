"""The probe's nodes: one that measures any other node, and sources of seeded or captured inputs."""

import copy
import inspect
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, ClassVar

import comfy.model_management as management
import comfy.model_patcher
import comfy.utils
import folder_paths
import nodes as stock
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...rocm_ninodes.bench.gauges import TodaysAttention, flop_counter, measure_exactly, unfolding
from ...rocm_ninodes.capture.reader import load_capture
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.ledger.tracer import Tracer
from ...rocm_ninodes.operations import linear
from ...rocm_ninodes.operations.attention import rewrites
from ...rocm_ninodes.operations.convolution import choice
from ...rocm_ninodes.policy import dtype_name, policy_for
from ...rocm_ninodes.records.outcome import BLENDED, OURS, STOCK, Fidelity, RunOutcome
from ...rocm_ninodes.store import store_for
from ..host.patchers import compute_dtype
from ..host.version import host_version
from ..run.operations import router_for
from ..run.recording import weight_sample
from ..run.running import Run
from .seeded import h3_vae
from .trained import trained_model

_LINKS = 12
_RACED = {candidate.name for field in (choice.CANDIDATES, linear.CANDIDATES, rewrites.REWRITES) for candidate in field}
_FILE_INPUTS = {"ckpt_name": "checkpoints", "unet_name": "diffusion_models", "vae_name": "vae"}


class _Instrument:
    """Its settings come as JSON in `spec`, and its links as `in0`, `in1` and so on, named by `spec["links"]`."""

    CATEGORY, FUNCTION = "_for_testing", "execute"
    RETURN_TYPES: ClassVar[tuple[str, ...]] = ("*",) * _LINKS

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"spec": ("STRING", {})}, "optional": {f"in{n}": ("*", {}) for n in range(_LINKS)}}

    def execute(self, spec: str, **links: Any) -> tuple[Any, ...]:
        settings = json.loads(spec)
        named = {name: links[f"in{index}"] for index, name in enumerate(settings.pop("links", ()))}
        return (*self.work(**settings, **named), *[None] * _LINKS)[:_LINKS]

    def work(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError


class Probe(_Instrument):
    """Runs the node `node`, and writes its cost, its result and a picture to files that start with `prefix`."""

    OUTPUT_NODE = True

    def work(self, /, node: str, prefix: str, conditions: list[str], **inputs: Any) -> tuple[Any, ...]:
        started = time.perf_counter()
        kind, device = NODE_CLASS_MAPPINGS.get(node) or stock.NODE_CLASS_MAPPINGS[node], management.get_torch_device()
        call = kind().work if issubclass(kind, _Instrument) else getattr(kind(), kind.FUNCTION)
        if "fp64" in conditions and "vae" in inputs:
            inputs["vae"] = in_fp64(inputs["vae"])
        before, earlier = describe(device), list(_recent())
        with ExitStack() as stack:
            if "cold" in conditions:
                _drop_cached_pages(inputs)
            if "unfolding" in conditions:
                stack.enter_context(unfolding())
            if "today's attention" in conditions:
                stack.enter_context(TodaysAttention())
            if "no mmap" in conditions:
                stack.enter_context(_mmap_disabled())
            counter = stack.enter_context(flop_counter()) if "count" in conditions else None
            tracer = stack.enter_context(Tracer()) if "count" in conditions else None
            profiler = (
                stack.enter_context(torch.profiler.profile(record_shapes=True)) if "profile" in conditions else None
            )
            with measure_exactly(device) as reading:
                result = call(**inputs)
        outputs = tuple(result.get("result", ()) if isinstance(result, dict) else getattr(result, "args", result))
        outcomes = [outcome for outcome in _recent() if not any(outcome is old for old in earlier)]
        worst = max(outcomes, key=lambda outcome: (OURS, STOCK, BLENDED).index(outcome.route), default=None)

        if profiler is not None:
            profiler.export_chrome_trace(prefix + ".trace.json")
        if "keep" in conditions:
            _keep(outputs, prefix)
        record = {
            **asdict(reading),
            "flops": counter and counter.get_total_flops(),
            "counts": tracer and tracer.counts(),
            "route": worst and worst.route,
            "reason": worst and worst.reason,
            "choices": [
                {name: count for name, count in outcome.choices.items() if name in _RACED} for outcome in outcomes
            ],
            "approximate": any(outcome.fidelity == Fidelity.APPROXIMATE for outcome in outcomes),
            "steps": _steps(outcomes),
            "samples": "model" in inputs or "guider" in inputs,
            "precisions": [outcome.precision for outcome in outcomes if outcome.precision]
            or _precisions(inputs, outputs),
            "model_bytes": outputs[0].model_size() if hasattr(outputs[0], "model_size") else None,
            "memory_share": 1 - (before.host_available - reading.peak_bytes) / before.host_total,
            "overhead_seconds": time.perf_counter() - started - reading.seconds,
        }
        with open(prefix + ".json", "w", encoding="utf-8") as file:
            json.dump(record, file)
        return outputs


class Facts(_Instrument):
    """Describes the machine, as text in the history."""

    OUTPUT_NODE = True

    def execute(self, spec: str, **links: Any) -> Any:
        device = management.get_torch_device()
        hardware = describe(device)
        facts = {
            "device": hardware.name,
            "kind": hardware.kind,
            "arch": hardware.arch,
            "threads": torch.get_num_threads(),
            "memory_bytes": hardware.host_total,
            "profile": policy_for(hardware).profile,
            "stock_vae_dtype": dtype_name(management.vae_dtype(device, [torch.bfloat16, torch.float32])),
            "torch": torch.__version__,
            "comfyui": host_version(),
        }
        if "kinds" in (settings := json.loads(spec)):
            facts["plain"] = list(filter(_is_plain, settings["kinds"]))
        return {"ui": {"text": [json.dumps(facts)]}, "result": (None,) * _LINKS}


class Races(_Instrument):
    """Stores the times that a capture has recorded, so that its races are not run again."""

    OUTPUT_NODE = True

    def work(self, times: dict[str, Any]) -> tuple[Any, ...]:
        for key, value in times.items():
            store_for(describe(management.get_torch_device())).put(key, value)
        return ()


class Noise(_Instrument):
    """A seeded LATENT, and a seeded IMAGE, of one shape."""

    def work(self, shape: list[int], scale: float = 1.0) -> tuple[Any, ...]:
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
        return {"samples": noise}, noise.sigmoid()


class Prompt(_Instrument):
    """A text's conditioning. Without a CLIP it is seeded: `tokens` rows, padded with zeros to `length`."""

    def work(self, model: Any, text: str, tokens: int = 77, length: int = 77, clip: Any = None) -> tuple[Any, ...]:
        if clip is not None:
            return tuple(stock.CLIPTextEncode().encode(clip, text))
        config = model.model.model_config.unet_config
        width = config.get("context_dim") or config.get("context_in_dim") or 4096
        generator = torch.Generator().manual_seed(sum(text.encode()))
        rows = torch.zeros(1, length, width)
        rows[:, :tokens] = torch.randn(tokens, width, generator=generator)
        pooled = torch.randn(1, 1280 if config.get("context_dim") else 768, generator=generator)
        return ([[rows, {"pooled_output": pooled}]],)


class Captured(_Instrument):
    """One input of a capture, or a part of one. A bare latent tensor is also given as a LATENT."""

    def work(self, path: str, name: str, part: str | None = None) -> tuple[Any, ...]:
        value = load_capture(path)["inputs"][name]
        value = value if part is None else value[part]
        return value, {"samples": value}


class Trained(_Instrument):
    """The small trained model, a conditioning that it ignores, and an empty latent for `count` pictures."""

    OUTPUT_NODE = True

    def work(self, count: int) -> tuple[Any, ...]:
        return trained_model(), [[torch.zeros(1, 1, 8), {}]], {"samples": torch.zeros(count, 3, 32, 32)}


class Sheet(_Instrument):
    """The trained model's pictures as one IMAGE, three to a row and four times enlarged."""

    def work(self, samples: dict[str, Tensor]) -> tuple[Any, ...]:
        rows = ((samples["samples"] + 1) / 2).clamp(0, 1).unflatten(0, (-1, 3)).permute(0, 3, 1, 4, 2)
        return (rows.flatten(2, 3).flatten(0, 1).repeat_interleave(4, 0).repeat_interleave(4, 1)[None],)


class Heads(_Instrument):
    """Seeded q, k and v on the device, `[3, 1, tokens, heads * 128]`, in fp16 on a GPU."""

    def work(self, tokens: int, heads: int) -> tuple[Any, ...]:
        device = management.get_torch_device()
        noise = torch.randn(3, 1, tokens, heads * 128, generator=torch.Generator().manual_seed(0))
        return (noise.to(device, torch.float32 if device.type == "cpu" else torch.float16),)


class Attention(_Instrument):
    """One attention call as WAN makes it, by ComfyUI alone or as in `ours` samplers. It gives a few of the rows."""

    def work(self, qkv: Tensor, ours: bool) -> tuple[Any, ...]:
        from comfy.ldm.modules.attention import optimized_attention

        run = Run("NinodesProbeAttention", "sample", qkv.device)
        run.refresh()
        options = {"optimized_attention_override": router_for(run, Counter()).override()} if ours else {}
        result = optimized_attention(qkv[0], qkv[1], qkv[2], qkv.shape[3] // 128, transformer_options=options)
        return (result[:, :: max(1, result.shape[1] // 256)],)


class H3(_Instrument):
    """MiniMax H3's VAE, with seeded weights."""

    def work(self, heads: int, layers: int) -> tuple[Any, ...]:
        return (h3_vae(heads, layers),)


class PlainRead(_Instrument):
    """Reads a model file into fresh memory and does nothing else: the floor for a loader."""

    def work(self, unet_name: str) -> tuple[Any, ...]:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        memory = torch.empty(os.path.getsize(path), dtype=torch.uint8)
        with open(path, "rb") as file:
            file.readinto(memory.numpy().data)
        return (None,)


def in_fp64(vae: Any) -> Any:
    """A copy of one of stock's VAEs that computes in fp64."""
    other = copy.copy(vae)
    other.first_stage_model, other.vae_dtype = copy.deepcopy(vae.first_stage_model).double(), torch.float64
    other.patcher = comfy.model_patcher.ModelPatcher(other.first_stage_model, vae.device, torch.device("cpu"))
    return other


@contextmanager
def _mmap_disabled() -> Iterator[None]:
    """What the flag --disable-mmap sets."""
    before, comfy.utils.DISABLE_MMAP = comfy.utils.DISABLE_MMAP, True
    try:
        yield
    finally:
        comfy.utils.DISABLE_MMAP = before


def _drop_cached_pages(inputs: dict[str, Any]) -> None:
    for name in _FILE_INPUTS.keys() & inputs.keys():
        if hasattr(os, "posix_fadvise") and (path := folder_paths.get_full_path(_FILE_INPUTS[name], inputs[name])):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _recent() -> Sequence[RunOutcome]:
    """Of the pack itself. The probe has a copy of its code, in which no node runs."""
    pack = stock.NODE_CLASS_MAPPINGS["NinodesReport"].__module__.removesuffix(".editor.report_node")
    recent: Sequence[RunOutcome] = sys.modules[f"{pack}.run.running"].RECENT
    return recent


def _steps(outcomes: Sequence[RunOutcome]) -> list[float]:
    """How many steps' worth the model really ran, and how many steps there were."""
    forecasts = [outcome.steps for outcome in outcomes if outcome.steps and outcome.steps.forecast]
    total = sum(outcome.steps.total for outcome in outcomes if outcome.steps and not outcome.parent)
    return [total - sum(steps.total * steps.forecast / (steps.forecast + steps.real) for steps in forecasts), total]


def _precisions(inputs: dict[str, Any], outputs: Sequence[Any]) -> list[str]:
    """Those that a node's models compute in, or that the VAEs which it loads are stored in."""
    model = getattr(inputs.get("guider"), "model_patcher", inputs.get("model"))
    vaes = [value.vae_dtype for value in (inputs.get("vae"), *outputs) if hasattr(value, "vae_dtype")]  # type: ignore[union-attr]
    vaes += [output.dtype for output in outputs[:1] if isinstance(output, Tensor) and output.itemsize == 2]
    return list(map(dtype_name, [*vaes, *([compute_dtype(model)] if hasattr(model, "get_model_object") else [])]))


def _is_plain(name: str) -> bool:
    """Whether a node is a function of its inputs alone, which the probe can call."""
    if (kind := stock.NODE_CLASS_MAPPINGS.get(name)) is None or getattr(kind, "INPUT_IS_LIST", False):
        return False
    declared = kind.INPUT_TYPES()
    specs = [spec for part in ("required", "optional") for spec in declared.get(part, {}).values()]
    special = any(str(spec[0]).startswith("COMFY_") or (len(spec) > 1 and spec[1].get("lazy")) for spec in specs)
    lists = any(getattr(kind, "OUTPUT_IS_LIST", None) or ())
    simple = not (
        special or lists or declared.get("hidden") or inspect.iscoroutinefunction(getattr(kind, kind.FUNCTION))
    )
    return (
        simple
        and 0 < len(kind.RETURN_TYPES) <= _LINKS
        and sum(len(spec) < 2 or "default" not in spec[1] for spec in specs) <= _LINKS
    )


def _keep(outputs: Sequence[Any], prefix: str) -> None:
    value = outputs[0]
    if isinstance(value, Tensor) and value.ndim == 4:
        picture = (
            value[len(value) // 2, :, :, :3].float().nan_to_num().clamp(0, 1).mul(255).round().byte().cpu().numpy()
        )
        Image.fromarray(picture).save(prefix + ".png")
    elif isinstance(value, dict) and isinstance(value.get("samples"), Tensor):
        value = value["samples"]
    elif hasattr(patcher := getattr(value, "patcher", value), "model_size"):
        value = weight_sample(patcher)
    else:  # a video with its audio, or prompts that hold what was encoded
        leaves = (part for leaf in tree_leaves(outputs) for part in getattr(leaf, "tensors", [leaf]))
        tensors = [leaf.flatten().float().cpu() for leaf in leaves if isinstance(leaf, Tensor)]
        value = torch.cat(tensors) if tensors else None
    if isinstance(value, Tensor):
        np.save(prefix + ".npy", value.float().cpu().numpy())


NODE_CLASS_MAPPINGS: dict[str, Any] = {
    "NinodesProbe": Probe,
    **{
        f"NinodesProbe{kind.__name__}": kind
        for kind in (Facts, Races, Noise, Prompt, Captured, Heads, Attention, H3, PlainRead, Trained, Sheet)
    },
}
