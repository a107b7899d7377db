"""Where a variant's code comes from: the pack's own files, or the Triton of this machine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from ..device.subprocess import SKIPPED, TrialVerdict
from ..device.trials import SkippedError
from ..hardware import override_warning
from ..store import kernel_dir
from . import shipped
from .cache import compile_missing, compiler_version, read
from .operation import Launch, Variant
from .toolchain import missing_tool


class Backend(ABC):
    """One source of launches."""

    name: str
    """As `doctor` and `selftest` say it."""

    @abstractmethod
    def unavailable_reason(self) -> str | None:
        """What this machine lacks for any of its kernels to run."""

    @abstractmethod
    def compiler(self) -> str:
        """For the names of trials and races."""

    def integrity_error(self, variant: Variant) -> str | None:
        """What is known to be wrong with a variant, without compiling or trying it."""
        return None

    def prepare(
        self, variants: Sequence[Variant], target: str, checkpoint: Callable[[], None]
    ) -> dict[Variant, TrialVerdict]:
        """Make their code objects. Returns the verdicts of those that are not usable."""
        return {}

    @abstractmethod
    def load(self, variant: Variant, target: str, device: torch.device) -> Launch:
        """After `prepare`."""


class _Shipped(Backend):
    name = "shipped"
    unavailable_reason, compiler, integrity_error = (
        staticmethod(shipped.unavailable_reason),
        staticmethod(shipped.compiler),
        staticmethod(shipped.integrity_error),
    )

    def load(self, variant: Variant, target: str, device: torch.device) -> Launch:
        return shipped.load(variant, device)


class _Compiled(Backend):
    """Through Triton's own launcher, which serves NVIDIA too, and shares nothing with ours that could fail."""

    name = "compiled here"

    def unavailable_reason(self) -> str | None:
        return (missing := missing_tool()) and (override_warning() or missing)

    def compiler(self) -> str:
        return f"Triton {compiler_version()}"

    def prepare(
        self, variants: Sequence[Variant], target: str, checkpoint: Callable[[], None]
    ) -> dict[Variant, TrialVerdict]:
        failed = compile_missing(variants, target, kernel_dir(), checkpoint)
        for variant in variants:
            if (entry := read(variant, target, kernel_dir())) and entry.fault:
                failed[variant] = {"status": SKIPPED, "reason": f"with this Triton it {entry.fault}"}
        return failed

    def load(self, variant: Variant, target: str, device: torch.device) -> Launch:
        from .compiler import launcher

        if (entry := read(variant, target, kernel_dir())) is None:
            raise SkippedError("its code object has gone from the cache")
        return launcher(variant, entry.binary, entry.metadata)


class _Interpreted(Backend):
    name = "interpreted"

    def unavailable_reason(self) -> str | None:
        return None

    def compiler(self) -> str:
        return f"the interpreter of Triton {compiler_version()}"

    def load(self, variant: Variant, target: str, device: torch.device) -> Launch:
        from .compiler import launcher

        return launcher(variant)


SHIPPED, COMPILED, INTERPRETED = _Shipped(), _Compiled(), _Interpreted()
BACKENDS = {backend.name: backend for backend in (SHIPPED, COMPILED, INTERPRETED)}


def backends_for(target: str) -> list[Backend]:
    """In the order in which they are asked."""
    if is_interpreted():
        return [INTERPRETED]
    return [SHIPPED, COMPILED] if target == shipped.TARGET else [COMPILED]


def is_interpreted() -> bool:
    """Whether Triton runs kernels in Python, on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"
