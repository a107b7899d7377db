"""Opening model files for the loaders: every check, then our reader, or stock's where ours does not apply."""

import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import comfy.model_management as management
import comfy.utils
import folder_paths
from torch import Size, Tensor

from ...rocm_ninodes.errors import UnsupportedError, is_out_of_memory
from ...rocm_ninodes.loading.formats import Diagnosis, naming_of, quantization_of, scaled_shapes
from ...rocm_ninodes.loading.header import Header, read_header
from ...rocm_ninodes.loading.holes import check_filled
from ...rocm_ninodes.loading.identity import HEAD_BYTES, bad_file, container_of, model_kind
from ...rocm_ninodes.loading.lazy import lazy_state_dict
from ...rocm_ninodes.loading.pickles import check_named, unreadable
from ...rocm_ninodes.loading.reader import Reader
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.records.outcome import STOCK, Advice
from ..host.execution import progress_reporter
from ..host.memory import is_paging
from ..host.quantized import known_quantizations
from ..kept.memory import relieve
from ..run.running import Run

_PICKLE = "it is not a safetensors file"
_COPIED_SHARE = 0.05
_SMALL_FILE = 512 << 20
_CACHE_SHARE = 0.25
"""A file above this share of the free memory is not left in the system's file cache."""


@dataclass(frozen=True)
class ModelFile:
    """An open file. Its tensors last only until the loader returns."""

    name: str
    path: str
    kind: str | None
    tensors: dict[str, Tensor]
    metadata: dict[str, str] | None
    quantization: Diagnosis | None = None
    """One that ComfyUI does not read."""
    naming: Diagnosis | None = None
    """Another program's, which ComfyUI may not read."""
    scaled: frozenset[Size] = frozenset()
    """The shapes of the weights that need a scale."""


def file_state(folder: str, *names: str | None) -> str:
    """A value that changes when a file is replaced, so that ComfyUI runs its loader again."""
    paths = (folder_paths.get_full_path(folder, name) for name in names if isinstance(name, str))
    states = (os.stat(path) for path in paths if path is not None)
    return repr([(state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino) for state in states])


@contextmanager
def model_files(run: Run, folder: str, names: Sequence[str]) -> Iterator[list[ModelFile]]:
    """The named files of a models folder. All are checked before any is read."""
    paths = [folder_paths.get_full_path_or_raise(folder, name) for name in names]
    with ExitStack() as stack:
        files = [stack.enter_context(_open(name, path)) for name, path in zip(names, paths, strict=True)]
        sizes = [os.fstat(file.fileno()).st_size for file in files]
        headers = [_check(run, *given) for given in zip(names, files, sizes, strict=True)]
        if relieve(run.device, sum(sizes)):
            run.refresh()
        if sum(sizes) > run.policy.budget:
            run.warn(
                f"{' and '.join(names)} takes {size_text(sum(sizes))}, and the memory budget is "
                f"{size_text(run.policy.budget)}. Expect offloading or swapping; an fp8 version would be smaller.",
                Advice("Use an fp8 version of the model, which takes half the memory."),
            )

        on_read, opened, readers = _progress(sum(sizes)), [], list[Reader | None]()
        for name, path, file, size, header in zip(names, paths, files, sizes, headers, strict=True):
            if isinstance(header, str):
                tensors, metadata = _read_by_stock(name, path, header)
                readers.append(None)
            else:
                evict = size > _CACHE_SHARE * run.hardware.host_available
                reader = Reader(
                    name, file, on_read, evict=evict, mapped=size <= _SMALL_FILE and not comfy.utils.DISABLE_MMAP
                )
                stack.callback(reader.close)
                tensors, metadata = stack.enter_context(lazy_state_dict(reader, header.entries)), header.metadata
                readers.append(reader)
            form = quantization_of(tensors, metadata, known_quantizations()), naming_of(tensors), scaled_shapes(tensors)
            opened.append(ModelFile(name, path, model_kind(tensors), tensors, metadata, *form))
        if reasons := dict.fromkeys(header for header in headers if isinstance(header, str)):
            run.outcome.route, run.outcome.reason = STOCK, " and ".join(reasons)
        yield opened
    run.outcome.work = ", ".join(map(_how_read, names, sizes, readers))


def _read_by_stock(name: str, path: str, reason: str) -> tuple[dict[str, Tensor], dict[str, str] | None]:
    try:
        tensors, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    except management.InterruptProcessingException:
        raise
    except Exception as error:  # unpickling a damaged file can raise anything
        if is_out_of_memory(error):
            raise
        if reason == _PICKLE:
            raise unreadable(name, path) from error
        advice = "Update ComfyUI and PyTorch, or use an fp8 or bf16 version of the model."
        raise bad_file(name, f"cannot be read by this ComfyUI ({str(error)[:200]})", advice) from error
    check_named(name, tensors)
    return tensors, metadata


def _how_read(name: str, size: int, reader: Reader | None) -> str:
    if reader is None:
        return f"{name} ({size_text(size)}) by stock's reader"
    if reader.copied_bytes > _COPIED_SHARE * size:
        return f"{name} ({size_text(size)}) read with a second copy of {size_text(reader.copied_bytes)}"
    return f"{name} ({size_text(size)}) read in one copy"


def _open(name: str, path: str) -> BinaryIO:
    try:
        return open(path, "rb", buffering=0)
    except OSError as error:
        advice = "Check its permissions, and that no download is still writing it."
        raise bad_file(name, f"cannot be opened ({error.strerror})", advice) from error


def _check(run: Run, name: str, file: BinaryIO, size: int) -> Header | str:
    """The file's header, or the reason to leave it to stock's reader."""
    container = container_of(name, file.read(HEAD_BYTES))
    if container == "zip" and not zipfile.is_zipfile(file):
        raise bad_file(
            name, "is cut short: its zip directory is missing", "Let the download finish, or start it again."
        )
    if container != "safetensors":
        return _PICKLE
    try:
        header = read_header(name, file, size)
    except UnsupportedError as reason:
        return str(reason)
    check_filled(name, file, header.entries.values())
    if header.stray_bytes:
        run.warn(f"{name} has {header.stray_bytes:,} stray bytes after its last tensor. They are ignored.")
    return "DynamicVRAM maps weights itself" if is_paging() else header


def _progress(total: int) -> Callable[[int], None]:
    report, done = progress_reporter(), 0

    def on_read(count: int) -> None:
        nonlocal done
        done += count
        report(min(1.0, done / total))

    return on_read
