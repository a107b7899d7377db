"""ComfyUI's list of loaded models, and DynamicVRAM's pages."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from .checks import inside
from .needs import PAGING


def is_paging() -> bool:
    """Whether DynamicVRAM is on."""
    return bool(getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False))


def end_attempt() -> None:
    """Before a redo, what ComfyUI does after each node. Under DynamicVRAM a failed attempt leaves graphs and pins."""
    if is_paging() and not PAGING.lack:
        if prefetch := sys.modules.get("comfy.model_prefetch"):  # the oldest hosts have none
            prefetch.cleanup_prefetch_queues()
        management.reset_cast_buffers()
        inside("comfy_aimdo.model_vbar").vbars_reset_watermark_limits()
    management.soft_empty_cache()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a CUDA or ROCm device the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class KeptWeights(nn.Module):
    """ComfyUI's log names a loaded model by its class."""


class Listing(ModelPatcher):
    """Memory of ours among ComfyUI's loaded models. Other packs go through those, and expect a real patcher in each."""

    def __init__(self, device: torch.device, held: Callable[[], int], free: Callable[[float], int]) -> None:
        """`free` gets the bytes that are wanted, and returns those that it has freed."""
        self._held = held
        self._free = free
        super().__init__(KeptWeights(), device, device)

    def model_size(self) -> int:
        return self._held()

    loaded_size = model_size

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **options: Any) -> int:
        return self._free(memory_to_free)

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:
            self._free(math.inf)
        return self.model

    def enlist(self) -> None:
        """Enter the list, as the first to be evicted."""
        if all(loaded.model is not self for loaded in management.current_loaded_models):
            loaded = management.LoadedModel(self)
            loaded.model_offloaded_memory = lambda: 1 << 60  # the model that has the most offloaded goes first
            loaded.model_memory_required = lambda device: 0
            loaded.model_load()
            loaded.currently_used = False  # a ControlNet loads the used ones again
            management.current_loaded_models.append(loaded)
