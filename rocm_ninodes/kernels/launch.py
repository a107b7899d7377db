"""Getting kernels ready before a run, so that the run only launches them. Each is used or given up by itself."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from ..device.tuning_time import as_tuning
from ..errors import KernelError, NinodesError, is_out_of_memory
from ..hardware import Hardware
from ..log import logger
from ..policy import MIXED, dtype_name
from ..store import kernel_dir, store_for
from .backends import Backend, backends_for, is_interpreted
from .operation import Grid, Launch, Operation, Variant, digest_of
from .ops import VAE_OPERATIONS, VARIANTS
from .trial import earlier_failure, failures, title, trial_key

MODES = ("auto", "off", "force")
_devices: dict[tuple[object, ...], "Kernels"] = {}
_Refusals = Callable[[Backend, list[Variant]], Mapping[Variant, str | None]]


class _Assignment(NamedTuple):
    backend: Backend | None
    passed_over: list[str]
    """Why not the backends before it."""


class KernelStatus(NamedTuple):
    """For `doctor`, `selftest` and the Report."""

    running: str
    """Such as "shipped", "compiled here, because ..." or "none, because ..."."""
    off: str | None = None
    """Why some or all of a GPU's kernels are off, with what to do."""


@dataclass
class Kernels:
    """The variants that callers have asked for on one device."""

    launches: dict[Variant, Launch] = field(default_factory=dict)
    compiler: str = ""
    forced: bool = False
    """Whether they are to be used without a race."""
    off: dict[Variant, str] = field(default_factory=dict)
    """Why each of the others is not used."""
    assigned: dict[Variant, _Assignment] = field(default_factory=dict)

    def ranked(self, operation: str, precision: str, channels: int = 1, **constants: int) -> list[Variant]:
        """An operation's usable variants with these constants, from the cheapest on paper for a layer's channels."""
        own = (launch for launch in self.launches if launch.dtype == precision and launch.operation.name == operation)
        fitting = (variant for variant in own if constants.items() <= variant.constants.items())
        return sorted(fitting, key=lambda variant: variant.cost(channels))

    def identity(self, operations: Iterable[Operation]) -> str:
        """For the name of a race. It changes with their source and the compiler, so that the race is run again."""
        return f"{digest_of(operations)[:8]} on {self.compiler}"

    def run(self, variant: Variant, /, **arguments: object) -> None:
        """Launch a variant. If that fails, its operation is turned off with a warning, and KernelError is raised."""
        self._launch(variant, variant.grid(arguments), (), *[arguments[name] for name in variant.operation.parameters])

    def bind(self, variant: Variant, /, **arguments: object) -> Callable[..., None]:
        """`run` with its grid and scalars worked out once. It takes tensors laid out like those given, in order."""
        ordered = (arguments[name] for name in variant.operation.parameters)
        scalars = tuple(value for value in ordered if not isinstance(value, torch.Tensor))
        return partial(self._launch, variant, variant.grid(arguments), scalars)

    def _launch(self, variant: Variant, grid: Grid, trailing: tuple[object, ...], *leading: object) -> None:
        try:
            self.launches[variant](grid, *leading, *trailing)
        except Exception as error:  # Triton's errors share no narrower base. No launch checks for Cancel
            if is_out_of_memory(error):
                raise
            reason = f"{variant.name} failed to launch ({type(error).__name__}: {error})"
            self.turn_off(dict.fromkeys(variant.operation.variants, reason))
            raise KernelError(reason) from error

    def turn_off(self, reasons: dict[Variant, str]) -> None:
        """With one warning, unless its reason has been given before."""
        news = [reason for reason in dict.fromkeys(reasons.values()) if reason not in self.off.values()]
        self.off |= reasons
        for variant in reasons:
            self.launches.pop(variant, None)
        if news:
            logger.warning(
                "ROCm Ninodes runs without its fused kernels where they are off, because %s.", first_of(news)
            )


def kernels_for(
    hardware: Hardware,
    device: torch.device,
    dtype: torch.dtype,
    checkpoint: Callable[[], None] = lambda: None,
    mixed: bool = False,
) -> Kernels | None:
    """The kernels for a VAE's run, or None for the eager path."""
    precisions = (dtype_name(dtype), MIXED) if mixed else (dtype_name(dtype),)
    variants = [
        variant for operation in VAE_OPERATIONS for variant in operation.variants if variant.dtype in precisions
    ]
    return prepared(variants, hardware, device, checkpoint)


def prepared(
    variants: Sequence[Variant], hardware: Hardware, device: torch.device, checkpoint: Callable[[], None]
) -> Kernels | None:
    """A device's kernels, once these variants have been compiled and tried. None if not one of them is usable."""
    if not are_wanted(hardware):
        return None
    kernels = _devices.setdefault(_key(hardware, device), Kernels(forced=kernel_mode() == "force"))
    if new := [variant for variant in variants if variant not in kernels.launches and variant not in kernels.off]:
        try:
            with as_tuning():
                kernels.turn_off(_add(kernels, new, hardware, device, checkpoint))
        except InterruptedError as error:
            logger.warning("ROCm Ninodes will try its fused kernels again in the next run, because %s.", error)
    return kernels if any(variant in kernels.launches for variant in variants) else None


def are_wanted(hardware: Hardware) -> bool:
    """Whether kernels are meant to run on a device. On a CPU that takes the interpreter."""
    mode = kernel_mode()
    return mode != "off" and (hardware.kind == "cuda" or (mode == "force" and is_interpreted()))


def kernel_status(hardware: Hardware, device: torch.device) -> KernelStatus:
    """By this process's runs, and by the stored verdicts of earlier trials. It compiles and tries nothing."""
    if hardware.kind != "cuda":
        return KernelStatus("none, because they need a GPU")
    if kernel_mode() == "off":
        return KernelStatus("none, because ROCM_NINODES_KERNELS is off", "ROCM_NINODES_KERNELS is off: unset it")

    def remembered(backend: Backend, variants: list[Variant]) -> dict[Variant, str | None]:
        return {variant: earlier_failure(variant, backend, hardware) for variant in variants}

    kernels = known(hardware, device)
    found = _assign(VARIANTS.values(), hardware.arch, remembered) | kernels.assigned
    reasons = [*(kernels.off | _unassigned(found)).values()]
    off = first_of(reasons) if reasons else None
    usable = {variant: backend for variant, (backend, _) in found.items() if backend and variant not in kernels.off}
    if not (counts := Counter(backend.name for backend in usable.values())):
        return KernelStatus(f"none, because {off}", off)
    running = " and ".join(
        name if count == len(VARIANTS) else f"{count} {name}" for name, count in counts.most_common()
    )
    running += f", because {first_of(passed_over)}" if (passed_over := _passed_over(found)) else ""
    tried = any(store_for(hardware).get(trial_key(*pair)) is True for pair in usable.items())
    return KernelStatus(running if tried else f"{running}; not yet tried on this device", off)


def known(hardware: Hardware, device: torch.device) -> Kernels:
    """A device's kernels, as far as this process has asked for them."""
    return _devices.get(_key(hardware, device), Kernels())


def reason_for(variants: Iterable[Variant], hardware: Hardware, device: torch.device) -> str:
    """Why `prepared` has left out some of these variants."""
    off = known(hardware, device).off
    return next((off[variant] for variant in variants if variant in off), "our kernels are not ready")


def first_of(reasons: Iterable[str]) -> str:
    """One of many reasons, and their number."""
    first, *others = dict.fromkeys(reasons)
    return f"{first}; and {len(others)} more like it" if others else first


def kernel_mode() -> str:
    """ROCM_NINODES_KERNELS, which is one of MODES."""
    mode = os.environ.get("ROCM_NINODES_KERNELS", "").strip().lower() or "auto"
    if mode not in MODES:
        raise NinodesError(f"ROCM_NINODES_KERNELS is {mode!r}. Set it to one of {', '.join(MODES)}, or unset it.")
    return mode


def _key(hardware: Hardware, device: torch.device) -> tuple[object, ...]:
    return kernel_mode(), hardware.arch, device.type, device.index or 0, kernel_dir()


def _assign(variants: Iterable[Variant], target: str, refusals: _Refusals) -> dict[Variant, _Assignment]:
    """Each to the first backend that does not refuse it."""
    found = {variant: _Assignment(None, []) for variant in variants}
    for backend in backends_for(target):
        if left := [variant for variant, assignment in found.items() if assignment.backend is None]:
            missing = backend.unavailable_reason()
            refused = dict.fromkeys(left, missing) if missing else refusals(backend, left)
            for variant in left:
                if reason := refused.get(variant):
                    found[variant].passed_over.append(reason)
                else:
                    found[variant] = found[variant]._replace(backend=backend)
    return found


def _add(
    kernels: Kernels,
    variants: Sequence[Variant],
    hardware: Hardware,
    device: torch.device,
    checkpoint: Callable[[], None],
) -> dict[Variant, str]:
    """Returns the reason for each that was not added."""

    def load(backend: Backend, wanted: list[Variant]) -> dict[Variant, str]:
        launches, refused = _from(backend, wanted, hardware, device, checkpoint)
        if launches and backend.compiler() not in kernels.compiler.split(" and "):
            kernels.compiler = " and ".join(filter(None, (kernels.compiler, backend.compiler())))
        kernels.launches |= launches
        return refused

    found = _assign(variants, hardware.arch, load)
    if (passed_over := _passed_over(found)) and not _passed_over(kernels.assigned):
        logger.warning("ROCm Ninodes compiles kernels with Triton, because %s.", first_of(passed_over))
    kernels.assigned |= found
    return _unassigned(found)


def _passed_over(found: Mapping[Variant, _Assignment]) -> list[str]:
    return [reason for backend, reasons in found.values() if backend for reason in reasons]


def _unassigned(found: Mapping[Variant, _Assignment]) -> dict[Variant, str]:
    return {variant: ", and ".join(reasons) for variant, (backend, reasons) in found.items() if backend is None}


def _from(
    backend: Backend,
    variants: Sequence[Variant],
    hardware: Hardware,
    device: torch.device,
    checkpoint: Callable[[], None],
) -> tuple[dict[Variant, Launch], dict[Variant, str]]:
    """The launches, and the reason for each of the other variants."""
    try:
        launches, failed = {}, failures(variants, backend, hardware, device, checkpoint)
    except InterruptedError:
        raise
    except (NinodesError, OSError) as error:
        return {}, dict.fromkeys(variants, str(error))
    for variant in variants:
        if variant not in failed:
            try:
                launches[variant] = backend.load(variant, hardware.arch, device)
            except Exception as error:  # as for a launch
                failed[variant] = f"{title(variant, backend)} does not load ({type(error).__name__}: {error})"
    return launches, failed
