"""The probe's nodes: sources of seeded or captured inputs, and work that no node of ComfyUI does alone."""

import json
import os
from collections import Counter
from typing import Any, ClassVar

import comfy.model_management as management
import folder_paths
import nodes as stock
import torch
from torch import Tensor

from ...rocm_ninodes.capture.reader import load_capture
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.policy import dtype_name, policy_for
from ...rocm_ninodes.store import store_for
from ..compare.recorder import RECORDERS
from ..host.execution import latest_execution
from ..host.version import host_version
from ..run.operations import router_for
from ..run.running import Run
from .measuring import Probe
from .seeded import h3_vae
from .trained import trained_model

_LINKS = 3


class _Source:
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


class Stopwatch(_Source):
    """Starts the `Probe` of one run. ComfyUI runs an output node without links first."""

    OUTPUT_NODE = True

    def work(self, comparison: str, **settings: Any) -> tuple[Any, ...]:
        for key, earlier in list(RECORDERS.items()):
            if isinstance(earlier, Probe):
                earlier.timer.stop()  # its node may have failed, and only this thread can leave torch's modes
                del RECORDERS[key]
        if execution := latest_execution():
            RECORDERS[comparison] = Probe(execution, **settings)
        return ()


class Facts(_Source):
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
        return {"ui": {"text": [json.dumps(facts)]}, "result": (None,) * _LINKS}


class Races(_Source):
    """Stores the times that a capture has recorded, so that its races are not run again."""

    OUTPUT_NODE = True

    def work(self, times: dict[str, Any]) -> tuple[Any, ...]:
        for key, value in times.items():
            store_for(describe(management.get_torch_device())).put(key, value)
        return ()


class Noise(_Source):
    """A seeded LATENT, and a seeded IMAGE, of one shape."""

    def work(self, shape: list[int], scale: float = 1.0) -> tuple[Any, ...]:
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
        return {"samples": noise}, noise.sigmoid()


class Prompt(_Source):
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


class Captured(_Source):
    """One input of a capture, or a part of one. A bare latent tensor is also given as a LATENT."""

    def work(self, path: str, name: str, part: str | None = None) -> tuple[Any, ...]:
        value = load_capture(path)["inputs"][name]
        value = value if part is None else value[part]
        return value, {"samples": value}


class Trained(_Source):
    """The small trained model, a conditioning that it ignores, and an empty latent for `count` pictures."""

    OUTPUT_NODE = True

    def work(self, count: int) -> tuple[Any, ...]:
        return trained_model(), [[torch.zeros(1, 1, 8), {}]], {"samples": torch.zeros(count, 3, 32, 32)}


class Sheet(_Source):
    """The trained model's pictures as one IMAGE, three to a row and four times enlarged."""

    def work(self, samples: dict[str, Tensor]) -> tuple[Any, ...]:
        rows = ((samples["samples"] + 1) / 2).clamp(0, 1).unflatten(0, (-1, 3)).permute(0, 3, 1, 4, 2)
        return (rows.flatten(2, 3).flatten(0, 1).repeat_interleave(4, 0).repeat_interleave(4, 1)[None],)


class Heads(_Source):
    """Seeded q, k and v on the device, `[3, 1, tokens, heads * 128]`, in fp16 on a GPU."""

    def work(self, tokens: int, heads: int) -> tuple[Any, ...]:
        device = management.get_torch_device()
        noise = torch.randn(3, 1, tokens, heads * 128, generator=torch.Generator().manual_seed(0))
        return (noise.to(device, torch.float32 if device.type == "cpu" else torch.float16),)


class Attention(_Source):
    """One attention call as WAN makes it, by ComfyUI alone or as in `ours` samplers. It gives a few of the rows."""

    def work(self, qkv: Tensor, ours: bool) -> tuple[Any, ...]:
        from comfy.ldm.modules.attention import optimized_attention

        run = Run("NinodesProbeAttention", "sample", qkv.device)
        run.refresh()
        options = {"optimized_attention_override": router_for(run, Counter()).override()} if ours else {}
        result = optimized_attention(qkv[0], qkv[1], qkv[2], qkv.shape[3] // 128, transformer_options=options)
        return (result[:, :: max(1, result.shape[1] // 256)],)


class H3(_Source):
    """MiniMax H3's VAE, with seeded weights."""

    def work(self, heads: int, layers: int) -> tuple[Any, ...]:
        return (h3_vae(heads, layers),)


class PlainRead(_Source):
    """Reads a model file into fresh memory and does nothing else: the floor for a loader."""

    def work(self, unet_name: str) -> tuple[Any, ...]:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        memory = torch.empty(os.path.getsize(path), dtype=torch.uint8)
        with open(path, "rb") as file:
            file.readinto(memory.numpy().data)
        return (None,)


_KINDS = (Stopwatch, Facts, Races, Noise, Prompt, Captured, Heads, Attention, H3, PlainRead, Trained, Sheet)
NODE_CLASS_MAPPINGS: dict[str, Any] = {f"NinodesProbe{kind.__name__}": kind for kind in _KINDS}
