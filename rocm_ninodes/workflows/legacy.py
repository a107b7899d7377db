"""The nodes of the earlier rocm-ninodes pack, and what runs in their place.

Only the widgets at the front of a node carry over, up to its precision. The optional ones after them may be missing
from a saved workflow, and older versions of that pack had others there.
"""

import re
from dataclasses import dataclass

from .twins import PREFIX, WIDGETS


@dataclass(frozen=True)
class Successor:
    """The node that replaces an old one. Sockets keep their names, and outputs their places."""

    node: str
    widgets: tuple[str, ...]
    """The old node's first widgets, in their saved order."""
    sockets: tuple[str, ...] = ()
    outputs: int = 1
    dropped: tuple[str, ...] = ()
    """Those of `widgets` that mean nothing to the new node."""

    @property
    def carried(self) -> dict[str, str]:
        """The new name of each input that carries over, by its old name."""
        names = (name for name in (*self.sockets, *self.widgets) if name not in self.dropped)
        return {name: "precision" if name == "precision_mode" else name for name in names}


def _twin(stock: str, sockets: tuple[str, ...] = (), outputs: int = 1) -> Successor:
    return Successor(PREFIX + stock, WIDGETS[stock][0], sockets, outputs)


def _sampler(stock: str) -> Successor:
    widgets = (*WIDGETS[stock][0], "optimize_for_video", "precision_mode")
    return Successor(PREFIX + stock, widgets, _SAMPLER, dropped=("optimize_for_video",))


def _decode(*switches: str) -> Successor:
    widgets = ("tile_size", "overlap", *switches, "precision_mode")
    return Successor(PREFIX + "VAEDecode", widgets, _DECODE, dropped=("overlap", *switches))


_SAMPLER, _DECODE = ("model", "positive", "negative", "latent_image"), ("samples", "vae")
SUCCESSORS = {
    "ROCMOptimizedCheckpointLoader": _twin("CheckpointLoaderSimple", outputs=3),
    "ROCmDiffusionLoader": _twin("UNETLoader"),
    **{f"ROCMOptimizedVAEDecode{end}": _decode("use_rocm_optimizations") for end in ("", "V2Fixed")},
    **{f"ROCMOptimizedVAEDecode{end}": _decode() for end in ("V2", "V2Phase2", "V2Phase3")},
    "ROCMOptimizedVAEDecodeTiled": _twin("VAEDecodeTiled", _DECODE),
    "ROCMOptimizedKSampler": _sampler("KSampler"),
    "ROCMOptimizedKSamplerAdvanced": _sampler("KSamplerAdvanced"),
    "ROCMSamplerCustomAdvanced": _twin(
        "SamplerCustomAdvanced", ("noise", "guider", "sampler", "sigmas", "latent_image"), 2
    ),
    "ROCMLoRALoader": Successor("LoraLoader", ("lora_name", "strength_model", "strength_clip"), ("model", "clip"), 2),
}
SUCCESSORS |= {  # the names that its later versions give the same nodes
    "ROCm" + old.removeprefix("ROCM").removeprefix("Optimized"): successor
    for old, successor in SUCCESSORS.items()
    if old.startswith("ROCM") and "V2" not in old
}
_ONLY_DISPLAY = ("VAEPerformanceMonitor", "SamplerPerformanceMonitor", "FluxBenchmark", "MemoryOptimizer")
ONLY_DISPLAY = tuple(start + name for name in _ONLY_DISPLAY for start in ("ROCM", "ROCm"))
"""They give text for a person, and a workflow runs without them."""
WITHOUT_SUCCESSOR = ("ROCmGGUFLoader", "ROCMSamplerCustomAdvancedBenchmark", "ROCmTextGenerateLTX2Prompt")
LEGACY = frozenset((*SUCCESSORS, *ONLY_DISPLAY, *WITHOUT_SUCCESSOR))
CHOICES = {
    "weight_dtype": ("default", "fp8_e4m3fn", "fp8_e5m2"),
    "precision_mode": ("auto", "fp32", "fp16", "bf16"),
    "control_after_generate": ("fixed", "increment", "decrement", "randomize"),
}
"""What these old widgets can hold. Where one is missing or holds something else, the first choice stands in."""


def legacy_title(kind: str) -> str:
    """An old node's class name as words: "Optimized VAE Decode"."""
    return " ".join(re.findall(r"KSampler|LoRA|[A-Z][a-z]+\d?|[A-Z\d]+?(?=[A-Z][a-z]|V\d|$)", kind[len("ROCM") :]))


def successor_of(kind: str, has_clip: bool) -> Successor | None:
    """What replaces an old node. The old LoRA loader's CLIP was optional, and stock has two nodes for that."""
    if kind in ("ROCMLoRALoader", "ROCmLoRALoader") and not has_clip:
        return Successor("LoraLoaderModelOnly", ("lora_name", "strength_model"), ("model",))
    return SUCCESSORS.get(kind)
