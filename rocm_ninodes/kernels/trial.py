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
from .cache import compiler_version
from .loading import Launch, is_interpreted, load, precompile
from .operation import Variant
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
        expected = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        variant.reference(*expected)
        launch(variant.grid(named), *arguments)
        for result, right in zip(arguments, expected, strict=True):
            changed = isinstance(result, Tensor) and not torch.equal(result, right)  # an input may hold infinities
            if changed and KERNEL[right.dtype].breach(error_of(result, right, 0)):
                raise WrongError(f"{variant.name} differs from its reference")


def trial_key(variant: Variant) -> str:
    """Where the store keeps a trial's verdict."""
    compiler = "interpreted by" if is_interpreted() else "on"
    return f"kernel trial {variant.name} {variant.operation.digest[:8]} {compiler} Triton {compiler_version()}"


def earlier_failure(variant: Variant, hardware: Hardware) -> str | None:
    """How a variant failed in a trial whose verdict is stored."""
    if not isinstance(reason := store_for(hardware).get(trial_key(variant)), str):
        return None
    return f"{variant.name} failed its trial ({reason}). `python -m rocm_ninodes selftest` tries it again"


def failures(
    variants: Sequence[Variant], hardware: Hardware, device: torch.device, checkpoint: Callable[[], None]
) -> dict[Variant, str]:
    """Why each of these variants must not be used, for those that must not. Each is compiled and tried by itself."""
    store = store_for(hardware)
    failed = {each: reason for each in variants if (reason := earlier_failure(each, hardware))}
    for variant, verdict in precompile(
        [each for each in variants if each not in failed], hardware.arch, checkpoint
    ).items():
        remember(store, trial_key(variant), verdict)  # a crash or a hang would come again at every start
        failed[variant] = f"{variant.name} does not compile ({verdict['reason']})"
    untried = [each.name for each in variants if each not in failed and store.get(trial_key(each)) is None]
    for name, verdict in run_each("kernels.trial", untried, [hardware.arch, str(device)], {}, checkpoint).items():
        remember(store, trial_key(VARIANTS[name]), verdict)
        if verdict["status"] != PASSED:
            failed[VARIANTS[name]] = f"{name} failed its trial ({verdict['reason']})"
    return failed


def try_on(variant: Variant, target: str, device: torch.device) -> None:
    """Load a variant and check it. A kernel that faults takes its process's GPU context with it."""
    check(variant, load(variant, target), device)


def main(target: str, name: str) -> None:
    """In a child process: try each variant on the named device."""
    with on_trial(name) as device:
        work_through(
            lambda job, _: verdict_of(partial(try_on, VARIANTS[job], target, device), device),
            partial(is_alive, device),
        )
