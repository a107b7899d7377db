"""What a device is and how much memory it has at this moment."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from .device.container import limited

PCI_DEVICES = Path("/sys/bus/pci/devices")
CACHE_BYTES = 32 << 20
"""The last-level cache of gfx1151."""
L2_BYTES = 2 << 20


@dataclass(frozen=True)
class Hardware:
    """A snapshot of one device. Sizes are in bytes."""

    kind: str
    """torch's device type: "cpu", "cuda" (which includes ROCm) and so on."""
    name: str
    arch: str
    """"gfx1151", "sm_90", or the CPU's vector extension."""
    shares_host_memory: bool
    """False for a discrete GPU, and for an integrated one that lives in a BIOS carve-out."""
    device_total: int
    device_free: int
    host_total: int
    host_available: int

    @property
    def available(self) -> int:
        """The memory that new tensors on the device can use, with shared memory counted once."""
        free = min(self.device_free, self.device_total)  # ROCm can report more free than total
        return min(free, self.host_available) if self.shares_host_memory else free


def describe(device: torch.device) -> Hardware:
    """Read the device's identity and its current memory figures."""
    host = psutil.virtual_memory()
    host_total, host_available = limited(host.total, host.available)
    if device.type != "cuda":
        arch = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else device.type
        name = _processor_name() if device.type == "cpu" else str(device)
        return Hardware(device.type, name, arch, True, host_total, host_available, host_total, host_available)

    properties = torch.cuda.get_device_properties(device)
    free, total = torch.cuda.mem_get_info(device)
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    arch = _gpu_arch(properties)
    integrated = arch == "gfx1151" or bool(getattr(properties, "is_integrated", False))
    shared = integrated and not _is_carve_out(total, host.total, _dedicated_memory(properties))
    # Blocks that torch has cached are ours to reuse, but the driver and the system both count them as taken.
    host_available += reusable if shared else 0
    return Hardware("cuda", properties.name, arch, shared, total, free + reusable, host_total, host_available)


def override_warning(environ: Mapping[str, str] = os.environ) -> str | None:
    """What to do about an HSA_OVERRIDE_GFX_VERSION under which a gfx1151 would pass for another GPU."""
    if (version := environ.get("HSA_OVERRIDE_GFX_VERSION", "").strip()) in ("", "11.5.1"):
        return None
    return (
        f"HSA_OVERRIDE_GFX_VERSION={version} hides which GPU this is, and the pack's own kernels and rules need to see "
        "a gfx1151: on a Strix Halo, unset it and restart ComfyUI"
    )


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its queued work."""
    if device.type in ("cuda", "xpu", "mps"):
        getattr(torch, device.type).synchronize(*([] if device.type == "mps" else [device]))


def _gpu_arch(properties: Any) -> str:
    reported = getattr(properties, "gcnArchName", "")  # NVIDIA builds put the product name here
    return reported.split(":")[0] if reported.startswith("gfx") else f"sm_{properties.major}{properties.minor}"


def _is_carve_out(device_total: int, host_total: int, dedicated: int) -> bool:
    """Whether the GPU's pool was set aside by the BIOS, so that the system does not count it."""
    return dedicated >= 0.9 * device_total or device_total > 1.25 * host_total


def _dedicated_memory(properties: Any) -> int:
    """The size of the GPU's own memory according to the Linux driver, or 0 where it does not say."""
    try:
        address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        return int((PCI_DEVICES / address / "mem_info_vram_total").read_text(encoding="ascii"))
    except (AttributeError, OSError, ValueError):
        return 0


@cache
def _processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
