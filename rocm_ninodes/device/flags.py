"""Torch's process-wide math flags: strict while we work, and as they were afterwards.

Torch has two TF32 interfaces, `allow_tf32` and `fp32_precision`. It raises, even on a read, while they
disagree, and another pack may have used either. So both are set, and both are put back.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..hardware import Hardware

_PRECISION_OWNERS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


@contextmanager
def strict_math() -> Iterator[None]:
    """Run a block with TF32, fp16 accumulation and reduced-precision reductions off."""
    with ExitStack() as undo:
        _disable_tf32(undo)
        _accumulate_in_fp32(undo)
        yield


@contextmanager
def without_miopen(hardware: Hardware) -> Iterator[None]:
    """Run a block of a command as it would run in ComfyUI, which turns MIOpen off on RDNA3 and later."""
    library = torch.backends.cudnn
    before = library.enabled
    if hardware.arch.startswith(("gfx11", "gfx12")) and os.environ.get("COMFYUI_ENABLE_MIOPEN") != "1":
        library.enabled = False
    try:
        yield
    finally:
        library.enabled = before


def _disable_tf32(undo: ExitStack) -> None:
    owners = [owner for owner in map(_backend, _PRECISION_OWNERS) if hasattr(owner, "fp32_precision")]
    # Undone last, because the older setters also write these values.
    for owner in owners:
        undo.callback(_restore_precision, owner, owner.fp32_precision)
    for owner in owners:
        owner.fp32_precision = "ieee"

    # With every newer value at "ieee" the older getters raise only if their own state is not strict.
    matmul = _older_matmul_precision()
    undo.callback(torch.set_float32_matmul_precision, matmul)
    torch.set_float32_matmul_precision("highest")
    try:
        cudnn = torch.backends.cudnn.allow_tf32
    except RuntimeError:
        cudnn = True
    undo.callback(setattr, torch.backends.cudnn, "allow_tf32", cudnn)
    torch.backends.cudnn.allow_tf32 = False
    for owner in owners:
        owner.fp32_precision = "ieee"


def _older_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return "high"


def _restore_precision(owner: Any, value: str) -> None:
    """A value that was inherited from a parent goes on being inherited."""
    owner.fp32_precision = "none"
    if owner.fp32_precision != value:
        owner.fp32_precision = value


def _accumulate_in_fp32(undo: ExitStack) -> None:
    matmul = torch.backends.cuda.matmul
    for name in ("allow_fp16_accumulation", *_REDUCTIONS):
        if getattr(matmul, name, False):
            undo.callback(setattr, matmul, name, True)
            setattr(matmul, name, False)
    attention = torch.backends.cuda
    if hasattr(attention, "fp16_bf16_reduction_math_sdp_allowed") and attention.fp16_bf16_reduction_math_sdp_allowed():
        undo.callback(attention.allow_fp16_bf16_reduction_math_sdp, True)
        attention.allow_fp16_bf16_reduction_math_sdp(False)


def _backend(path: str) -> Any:
    library, part = path.split(".")
    return getattr(getattr(torch.backends, library), part, None)
