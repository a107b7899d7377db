"""Getting kernels ready while a plan is made, so that a run only launches them."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from subprocess import SubprocessError
from typing import Any

import torch

from ..errors import CrashError, KernelError, NinodesError
from ..hardware import Hardware
from ..log import logger
from ..policy import MIXED, dtype_name
from ..store import kernel_dir, store_for
from . import reference
from .cache import Compiled, compiled, compiler_version, run_apart, source_digest
from .grids import grid_of
from .toolchain import missing_tool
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
    failures: list[str] = field(default_factory=list)
    """Launches that raised. After the first, none of these kernels is used again."""

    def best(self, kernel: str, dtype: torch.dtype | str, channels: int, **constants: int) -> Variant | None:
        """The cheapest usable variant for a layer, in a dtype or a `precision`, and with these constants."""
        variants = ranked(kernel, dtype if isinstance(dtype, str) else dtype_name(dtype), channels)
        usable = (each for each in variants if each in self.launches)
        return next((each for each in usable if constants.items() <= each.constants.items()), None)

    def run(self, variant: Variant | None, /, **arguments: object) -> None:
        """Launch a variant with the arguments of its reference. Raises KernelError if that fails."""
        assert variant, "a candidate applies only where its kernels are usable"
        grid, ordered = grid_of(variant, arguments), [arguments[name] for name in parameters(variant.kernel)]
        try:
            self.launches[variant](grid, *ordered)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's errors share no narrower base. No launch checks for Cancel
            self.failures.append(f"{variant.name} failed to launch ({type(error).__name__}: {error})")
            raise KernelError(self.failures[-1]) from error


@cache
def parameters(kernel: str) -> tuple[str, ...]:
    """The names of a kernel's run-time arguments, in order."""
    listed = inspect.signature(getattr(reference, kernel)).parameters.values()
    return tuple(each.name for each in listed if each.kind is not each.KEYWORD_ONLY)


def variants_for(precision: str) -> list[Variant]:
    """The variants that a precision adds."""
    return [each for each in VARIANTS if each.dtype == precision]


def warn_of_eager(reason: object) -> None:
    """Say once why the kernels are not used."""
    logger.warning("ROCm Ninodes runs the VAE without its fused kernels, because %s.", reason)


def kernels_for(
    hardware: Hardware,
    device: torch.device,
    dtype: torch.dtype,
    checkpoint: Callable[[], None] = lambda: None,
    mixed: bool = False,
) -> Kernels | None:
    """The kernels for a run, or None for the eager path. A failure is logged once, and not tried again."""
    mode = kernel_mode()
    if mode == "off" or not (hardware.kind == "cuda" or (mode == "force" and is_interpreted())):
        return None
    key = (mode, hardware.arch, device, dtype, mixed, kernel_dir())
    if key not in _ready:
        try:
            precisions = [dtype_name(dtype), *[MIXED] * mixed]
            _ready[key] = _prepare(hardware, device, precisions, mode == "force", checkpoint)
        except (RuntimeError, OSError, ImportError, AttributeError, TypeError, ValueError, SubprocessError) as error:
            warn_of_eager(error)
            _ready[key] = None
    kernels = _ready[key]
    return None if kernels is None or kernels.failures else kernels


def kernel_mode() -> str:
    """ROCM_NINODES_KERNELS, which is one of MODES."""
    mode = os.environ.get("ROCM_NINODES_KERNELS", "").strip().lower() or "auto"
    if mode not in MODES:
        raise NinodesError(f"ROCM_NINODES_KERNELS is {mode!r}. Set it to one of {', '.join(MODES)}, or unset it.")
    return mode


def identity() -> str:
    """Of the kernels' source and the compiler."""
    return f"{source_digest()[:8]} on Triton {compiler_version()}"


def trial_key(precision: str) -> str:
    """Where the store keeps a trial's verdict: True, or how it crashed."""
    return f"kernel trial {precision} {identity()}"


def is_interpreted() -> bool:
    """Whether Triton runs kernels in Python, on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def load(
    variants: Iterable[Variant], target: str, checkpoint: Callable[[], None] = lambda: None
) -> dict[Variant, Launch]:
    """Launchers for those of the variants that compile cleanly."""
    if is_interpreted():
        from . import sources

        return {each: _launcher(getattr(sources, each.kernel), each) for each in variants}
    entries = compiled(list(variants), target, kernel_dir(), checkpoint)
    return {entry.variant: _launcher(_open(entry), entry.variant) for entry in entries if not entry.fault}


def _prepare(
    hardware: Hardware, device: torch.device, precisions: list[str], forced: bool, checkpoint: Callable[[], None]
) -> Kernels:
    if not is_interpreted() and (missing := missing_tool()):
        raise NinodesError(missing)
    launches: dict[Variant, Launch] = {}
    for precision in precisions:
        _try_apart(hardware, device, precision, checkpoint)
        launches |= load(variants_for(precision), hardware.arch, checkpoint)
    if not launches:
        raise NinodesError(f"no variant suits {hardware.arch} in {precisions[-1]}")
    return Kernels(launches, identity(), forced)


def _try_apart(hardware: Hardware, device: torch.device, precision: str, checkpoint: Callable[[], None]) -> None:
    """A kernel that faults would take this process's GPU context with it, so another process launches it first."""
    store, key = store_for(hardware), trial_key(precision)
    if isinstance(crash := store.get(key), str):
        raise NinodesError(f"an earlier trial failed: {crash}. `python -m rocm_ninodes selftest` tries them again")
    if store.get(key) is not True:
        try:
            if not is_interpreted():
                compiled(variants_for(precision), hardware.arch, kernel_dir(), checkpoint)
            run_apart("trial", [hardware.arch, str(device), precision], {}, checkpoint)
        except CrashError as error:  # it would cost minutes, or another fault, at every start
            store.put(key, str(error))
            raise
        store.put(key, True)


def _open(entry: Compiled) -> Any:
    from triton.compiler import CompiledKernel

    from .worker import source_of

    files = {path.name: str(path) for path in (entry.binary, entry.metadata)}
    kernel = CompiledKernel(source_of(entry.variant), files, entry.binary.stem)
    kernel[1, 1, 1]  # loads the code object onto the device now, and not at the first launch
    return kernel


def _launcher(kernel: Any, variant: Variant) -> Launch:
    from . import sources

    names, constants = getattr(sources, variant.kernel).arg_names, variant.constants
    given = [name for name in names if name not in constants]

    def launch(grid: tuple[int, int, int], *arguments: object) -> None:
        values = {**dict(zip(given, arguments, strict=False)), **constants}
        kernel[grid](*(values.get(name, 0) for name in names))  # what may be left out defaults to 0

    return launch
