"""Saying what a file is, when ComfyUI cannot build from it what a loader wants."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ...rocm_ninodes.errors import RAW_ERRORS, NinodesError, is_out_of_memory
from ...rocm_ninodes.loading.formats import REPACKAGED, UNREAD_SCALES, Diagnosis, holds_bare_numbers, shard_of
from ...rocm_ninodes.loading.identity import bad_file, wrong_kind
from ..host.quantized import is_quantized
from ..run.fallback import is_own_failure
from .files import ModelFile


def suspect(files: Sequence[ModelFile], wanted: str) -> ModelFile | None:
    """One whose names suggest another kind of model. That explains a failure, and is never the reason for one."""
    alike = (None, "a checkpoint", "a diffusion model" if wanted == "a checkpoint" else wanted)
    return next((file for file in files if file.kind not in alike), None)


def known_cause(files: Sequence[ModelFile], wanted: str) -> NinodesError | None:
    """The error for files in which ComfyUI has not found a model, if one is of another kind, format or naming."""
    if odd := suspect(files, wanted):
        return wrong_kind(odd.name, odd.kind, wanted)
    return _unusable(files) or next((_is(file, file.naming) for file in files if file.naming), None)


def unrecognised(file: ModelFile, wanted: str) -> NinodesError:
    """The error for a file in which ComfyUI has not found a model."""
    if file.kind == "a checkpoint" and wanted == "a VAE":
        return wrong_kind(file.name, file.kind, wanted)
    return known_cause([file], wanted) or wrong_kind(file.name, file.kind, wanted)


def check_scales(files: Sequence[ModelFile], built: nn.Module) -> None:
    """Raise if quantized numbers had the right shapes, so that ComfyUI has taken them without their scales."""
    scaled = [file for file in files if file.scaled]
    if not scaled or any(map(is_quantized, built.parameters())):
        return
    for file in scaled:
        if holds_bare_numbers(built.parameters(), file.scaled):
            raise _is(file, file.quantization or UNREAD_SCALES)


@contextmanager
def explained(files: Sequence[ModelFile], wanted: str) -> Iterator[None]:
    """Name the file, and its format if that is the cause, when ComfyUI trips over it or leaves weights unset."""
    try:
        yield
    except NinodesError as error:
        if not suspect(files, wanted) and (unusable := _unusable(files)):
            raise unusable from error
        raise
    except RAW_ERRORS as error:
        if is_own_failure(error):
            raise
        # From the shapes of packed weights, ComfyUI may take a model to be far larger than any memory.
        if is_out_of_memory(error) and not any(file.quantization for file in files):
            raise
        raise known_cause(files, wanted) or _tripped(files, wanted, error) from error


def _unusable(files: Sequence[ModelFile]) -> NinodesError | None:
    formats = ((file, file.quantization or shard_of(file.name)) for file in files)
    return next((_is(file, found) for file, found in formats if found), None)


def _is(file: ModelFile, found: Diagnosis) -> NinodesError:
    return bad_file(file.name, f"is {found.what}", found.advice)


def _tripped(files: Sequence[ModelFile], wanted: str, error: Exception) -> NinodesError:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    detail = next((line for line in lines if "size mismatch" in line), lines[0]).strip().rstrip(".")[:300]
    if isinstance(error, KeyError):
        detail = f"it lacks the weight {detail}"
    names = " or ".join(file.name for file in files)
    problem = f"is not {wanted} that this ComfyUI recognises ({detail})"
    return bad_file(names, problem, f"{REPACKAGED} If it is that one, update ComfyUI.")
