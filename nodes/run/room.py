"""Getting the room that a run needs from ComfyUI, with or without DynamicVRAM.

DynamicVRAM keeps weights in pages outside torch, and a pinned copy of them in system memory. Loading a model evicts
neither, and on AMD nothing does when the system runs short. So we evict first and measure afterwards.
"""

import time
from dataclasses import replace
from typing import Any

import comfy.model_management as management

from ..kept.memory import give_back
from .running import Run

_UNPIN_SECONDS = 0.05
"""Pins are released by another thread. ComfyUI waits this long for it too."""


def load_vae(run: Run, vae: Any, wanted: float) -> None:
    """Load a VAE with `wanted` bytes free beside it, if evicting gives them. The run's budget is then what is left."""
    management.load_models_gpu([vae.patcher], memory_required=wanted, force_full_load=vae.disable_offload)
    coming = _weights_to_come(vae)
    make_room(run, vae.patcher, wanted + coming)
    hardware = run.hardware
    on_host = coming if hardware.shares_host_memory else 0
    run.refresh(
        replace(
            hardware,
            device_free=max(0, hardware.device_free - coming),
            host_available=max(0, hardware.host_available - on_host),
        )
    )


def make_room(run: Run, patcher: Any, wanted: float, on_host: bool = False) -> None:
    """Evict kept weights, pinned copies and then other models, until `wanted` bytes are free, perhaps `on_host`."""
    run.refresh()
    if (run.hardware.shares_host_memory or not on_host) and give_back(run.device, wanted - run.hardware.available):
        run.refresh()
    short = wanted - run.hardware.host_available
    if short > 0 and (on_host or run.hardware.shares_host_memory) and hasattr(management, "free_pins"):
        management.free_pins(short)
        time.sleep(_UNPIN_SECONDS)
        run.refresh()
    short = wanted - run.hardware.available
    if short > 0 and (run.hardware.shares_host_memory or not on_host):
        kept = [model for model in management.current_loaded_models if model.model and model.model.is_clone(patcher)]
        management.free_memory(management.get_free_memory(run.device) + short, run.device, keep_loaded=kept)
        run.refresh()


def _weights_to_come(vae: Any) -> int:
    """DynamicVRAM reads a layer at its first use, into the VAE's dtype."""
    if not vae.patcher.is_dynamic():
        return 0
    size: int = sum(weight.numel() for weight in vae.first_stage_model.parameters()) * vae.vae_dtype.itemsize
    return max(0, size - int(vae.patcher.loaded_size()))
