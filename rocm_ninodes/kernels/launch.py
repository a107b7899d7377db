"""Getting kernels ready while a plan is made, so that a run only launches them."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..errors import NinodesError
from ..hardware import Hardware
from ..log import logger
from ..policy import dtype_name
from ..store import kernel_dir, store_for
from .cache import Compiled, compiled, compiler_version, run_apart, source_digest
from .variants import VARIANTS, Variant, ranked

MODES = ("auto", "off", "force")
Launch = Callable[..., None]
"""Takes a grid of three sizes, then the kernel's arguments. It neither allocates nor waits, so a graph can hold it."""
_ready: dict[tuple[object, ...], "Kernels | None"] = {}


@dataclass(frozen=True)
class Kernels:
    """The variants that can run on a device, in one dtype."""

    launches: Mapping[Variant, Launch]
    identity: str
    """Changes with the source and the compiler, so that the races are run again."""
    forced: bool = False

    def best(self, kernel: str, dtype: torch.dtype, channels: int) -> Variant | None:
        """The cheapest usable variant for a layer."""
        return next((each for each in ranked(kernel, dtype_name(dtype), channels) if each in self.launches), None)


def kernels_for(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, checkpoint: Callable[[], None] = lambda: None
) -> Kernels | None:
    """The kernels for a run, or None for the eager path. A failure is logged once, and not tried again."""
    mode = os.environ.get("ROCM_NINODES_KERNELS", "").strip().lower() or "auto"
    if mode not in MODES:
        raise NinodesError(f"ROCM_NINODES_KERNELS is {mode!r}. Set it to one of {', '.join(MODES)}, or unset it.")
    if mode == "off" or not (hardware.kind == "cuda" or (mode == "force" and is_interpreted())):
        return None
    key = (mode, hardware.arch, device, dtype, kernel_dir())
    if key not in _ready:
        try:
            _ready[key] = _prepare(hardware, device, dtype, mode == "force", checkpoint)
        except (RuntimeError, OSError, ImportError, AttributeError, TypeError, ValueError) as error:
            logger.warning("ROCm Ninodes runs the VAE without its fused kernels, because %s.", error)
            _ready[key] = None
    return _ready[key]


def is_interpreted() -> bool:
    """Whether Triton runs kernels in Python, on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def load(
    variants: Iterable[Variant], target: str, checkpoint: Callable[[], None] = lambda: None
) -> dict[Variant, Launch]:
    """Launchers for those of the variants that compile cleanly."""
    if is_interpreted():
        from . import sources

        return {each: partial(_launch, getattr(sources, each.kernel), each) for each in variants}
    entries = compiled(list(variants), target, kernel_dir(), checkpoint)
    return {entry.variant: partial(_launch, _open(entry), entry.variant) for entry in entries if not entry.fault}


def _prepare(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, forced: bool, checkpoint: Callable[[], None]
) -> Kernels:
    identity = f"{source_digest()[:8]} on Triton {compiler_version()}"
    variants = [each for each in VARIANTS if each.dtype == dtype_name(dtype)]
    if not is_interpreted():
        compiled(variants, hardware.arch, kernel_dir(), checkpoint)
    # A kernel that faults would take this process's GPU context with it, so another process launches it first.
    store, key = store_for(hardware), f"kernel trial {dtype_name(dtype)} {identity}"
    if store.get(key) is not True:
        run_apart("trial", [hardware.arch, str(device), dtype_name(dtype)], {}, checkpoint)
        store.put(key, True)
    launches = load(variants, hardware.arch, checkpoint)
    if not launches:
        raise NinodesError(f"no variant suits {hardware.arch} in {dtype_name(dtype)}")
    return Kernels(launches, identity, forced)


def _open(entry: Compiled) -> Any:
    from triton.compiler import CompiledKernel

    from .worker import source_of

    files = {path.name: str(path) for path in (entry.binary, entry.metadata)}
    kernel = CompiledKernel(source_of(entry.variant), files, entry.binary.stem)
    kernel[1, 1, 1]  # loads the code object onto the device now, and not at the first launch
    return kernel


def _launch(kernel: Any, variant: Variant, grid: tuple[int, int, int], *arguments: object) -> None:
    kernel[grid](*arguments, *variant.blocks)
