"""ROCm's two BLAS libraries. Neither always wins, but on some builds one of them crashes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch.nn import functional

from ..accuracy import is_close
from ..hardware import describe
from ..log import logger
from ..policy import DTYPES
from ..store import cache_dir, store_for
from . import halves
from .subprocess import PASSED, run_each, work_through
from .trials import WrongError, is_alive, on_trial, remember, verdict_of
from .tuning_time import as_tuning

LIBRARIES = {"rocblas": "cublas", "hipblaslt": "cublaslt"}
"""Torch calls them by the names of NVIDIA's."""
_SETTINGS = ("TORCH_BLAS_PREFER_HIPBLASLT", "TORCH_BLAS_PREFER_CUBLASLT")
_tried: dict[tuple[object, ...], str | None] = {}


@contextmanager
def preferring(library: str) -> Iterator[None]:
    """Let a block's products use one of LIBRARIES, and put torch's setting back."""
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(LIBRARIES[library])
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)


def no_switch(library: str, device: torch.device, checkpoint: Callable[[], None]) -> str | None:
    """Why torch must not be switched to a library, or why that would change nothing."""
    if objection := no_trial(library, device):
        return objection
    if (key := (library, device, cache_dir())) not in _tried:
        try:
            _tried[key] = _trial(library, device, checkpoint)
        except OSError as error:
            return str(error)
    return _tried[key]


def no_trial(library: str, device: torch.device) -> str | None:
    """Why not even a child process is to switch to a library."""
    if device.type != "cuda" or not torch.version.hip:
        return "it needs ROCm"
    if is_in_use(library):
        return "torch uses that library already"
    if setting := next((name for name in _SETTINGS if os.environ.get(name, "").strip()), None):
        return f"{setting} chooses the library"
    return "this torch ignores the choice of that library" if _is_ignored(library) else None


def is_in_use(library: str) -> bool:
    """By torch's own word."""
    return str(torch.backends.cuda.preferred_blas_library()).lower().endswith(LIBRARIES[library])


def trial_key(library: str) -> str:
    """Where the store keeps a trial's verdict."""
    return f"library trial {library}"


def check(library: str, device: torch.device) -> None:
    """Every kind of product that a candidate may ask of a library, in each dtype. This may crash the process."""
    generator, large = torch.Generator().manual_seed(0), torch.ones(2048, 2048, device=device)
    with preferring(library):  # a large product in fp32 is what has hung owners' GPUs
        if float((large @ large).mean()) != len(large):
            raise WrongError("its large products in fp32 are wrong")
    for dtype in DTYPES.values():
        x, weight = torch.randn(2, 2, 272, 256, generator=generator).to(dtype)
        expected, a, b = x.float() @ weight.float().mT, x.to(device), weight.to(device)
        with preferring(library):
            results = [a @ b.mT, functional.linear(a[0], b[0], a.new_zeros(272)), a[0] @ b[0].T]
            if dtype == torch.float16 and halves.can_multiply(device):
                results.append(halves.product(a, b))
        if not all(is_close(result.cpu(), expected if result.ndim == 3 else expected[0], dtype) for result in results):
            raise WrongError(f"its products in {dtype} are wrong")


@cache
def _is_ignored(library: str) -> bool:
    """Some builds take the setting and go on with the other library, so it is read back."""
    try:
        with preferring(library):
            return not is_in_use(library)
    except RuntimeError:
        return True


def _trial(library: str, device: torch.device, checkpoint: Callable[[], None]) -> str | None:
    store = store_for(describe(device))
    if (stored := store.get(trial_key(library))) is not None:
        return None if stored is True else f"its trial failed: {stored}"
    with as_tuning():
        verdict = run_each("device.blas", [library], [str(device)], checkpoint=checkpoint)[library]
    remember(store, trial_key(library), verdict)
    if verdict["status"] == PASSED:
        return None
    logger.warning("ROCm Ninodes will not switch to %s, because its trial failed: %s", library, verdict["reason"])
    return f"its trial failed: {verdict['reason']}"


def main(name: str) -> None:
    """In a child process: try each library on the named device."""
    with on_trial(name) as device:
        work_through(lambda library, _: verdict_of(partial(check, library, device), device), partial(is_alive, device))
