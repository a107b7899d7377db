"""A kernel against its reference, on the device and in a child process, before it is used."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..accuracy import KERNEL, error_of
from ..device.subprocess import PASSED, run_each, work_through
from ..device.trials import WrongError, is_alive, on_trial, remember, verdict_of
from ..hardware import Hardware
from ..policy import DTYPES
from ..store import store_for
from .backends import BACKENDS, SHIPPED, Backend
from .operation import Launch, Variant
from .ops import VARIANTS


def check(variant: Variant, launch: Launch, device: torch.device) -> None:
    """Raise WrongError unless a variant computes what its reference does, and writes nowhere else."""
    generator = torch.Generator().manual_seed(0)

    def draw(**shapes: tuple[int, ...]) -> dict[str, Tensor]:
        return {
            name: torch.randn(shape, generator=generator).to(device, DTYPES[variant.argument_type(name)[1:]])
            for name, shape in shapes.items()
        }

    for named in variant.operation.trials(variant, draw):
        arguments = [named[name] for name in variant.operation.parameters]
        expected = [argument.clone() if isinstance(argument, Tensor) else argument for argument in arguments]
        variant.reference(*expected)
        launch(variant.grid(named), *arguments)
        for result, right in zip(arguments, expected, strict=True):
            changed = isinstance(result, Tensor) and not torch.equal(result, right)  # an input may hold infinities
            if changed and KERNEL[right.dtype].breach(error_of(result, right, 0)):
                raise WrongError(f"{variant.name} differs from its reference")


def trial_key(variant: Variant, backend: Backend) -> str:
    """Where the store keeps a trial's verdict."""
    return f"kernel trial {variant.name} {variant.operation.digest[:8]} on {backend.compiler()}"


def title(variant: Variant, backend: Backend) -> str:
    """For a sentence."""
    return f"the shipped {variant.name}" if backend is SHIPPED else variant.name


def earlier_failure(variant: Variant, backend: Backend, hardware: Hardware) -> str | None:
    """How a variant's file is damaged, or how it failed in a trial whose verdict is stored."""
    if damage := backend.integrity_error(variant):
        return damage
    if not isinstance(reason := store_for(hardware).get(trial_key(variant, backend)), str):
        return None
    return f"{title(variant, backend)} failed its trial ({reason}; `python -m rocm_ninodes selftest` tries it again)"


def forget_failures(variant: Variant, hardware: Hardware) -> None:
    """So that each backend's code for it is tried again, when it is next needed."""
    store = store_for(hardware)
    for key, verdict in store.items():
        if key.startswith(f"kernel trial {variant.name} ") and isinstance(verdict, str):
            store.put(key, None)


def failures(
    variants: Sequence[Variant],
    backend: Backend,
    hardware: Hardware,
    device: torch.device,
    checkpoint: Callable[[], None],
) -> dict[Variant, str]:
    """Why each of these variants must not be used, for those that must not. Each is compiled and tried by itself.

    Raises InterruptedError if a trial has ended for a reason that says nothing about its variant.
    """
    store, keys = store_for(hardware), {variant: trial_key(variant, backend) for variant in variants}
    failed = {variant: reason for variant in variants if (reason := earlier_failure(variant, backend, hardware))}
    fresh = [variant for variant in variants if variant not in failed]
    for variant, verdict in backend.prepare(fresh, hardware.arch, checkpoint).items():
        remember(store, keys[variant], verdict)  # a crash or a hang would come again at every start
        failed[variant] = f"{variant.name} does not compile ({verdict['reason']})"
    untried = [variant.name for variant in fresh if variant not in failed and store.get(keys[variant]) is None]
    arguments = [backend.name, hardware.arch, str(device)]
    verdicts = run_each("kernels.trial", untried, arguments, {}, checkpoint)
    for name, verdict in verdicts.items():
        remember(store, keys[VARIANTS[name]], verdict)
        if verdict["status"] != PASSED:
            failed[VARIANTS[name]] = f"{title(VARIANTS[name], backend)} failed its trial ({verdict['reason']})"
    if any(verdict.get("out_of_memory") for verdict in verdicts.values()):
        raise InterruptedError("the device had no memory to spare for their trial")
    return failed


def try_on(variant: Variant, backend: Backend, target: str, device: torch.device) -> None:
    """Load a variant and check it. A kernel that faults takes its process's GPU context with it."""
    check(variant, backend.load(variant, target, device), device)


def main(backend: str, target: str, name: str) -> None:
    """In a child process: try each variant on the named device."""
    with on_trial(name) as device:
        work_through(
            lambda job, _: verdict_of(partial(try_on, VARIANTS[job], BACKENDS[backend], target, device), device),
            partial(is_alive, device),
        )
