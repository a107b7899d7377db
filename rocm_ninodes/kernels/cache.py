"""Compiled kernels on disk, keyed by source, variant, target and compiler version."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..apart import run_main
from ..errors import NinodesError
from ..text import write_atomically
from .variants import Variant

FORMAT = 1
SHARED_BYTES = 64 << 10
"""What one workgroup may use on RDNA and CDNA."""
_TIMEOUT_SECONDS = 300
_FAULTS = {
    "vgpr_spill_count": "spills vector registers",
    "sgpr_spill_count": "spills scalar registers",
    "private_segment_fixed_size": "needs scratch memory",
    "uses_dynamic_stack": "uses a dynamic stack",
}


@dataclass(frozen=True)
class Compiled:
    """A code object in the cache."""

    variant: Variant
    binary: Path
    metadata: Path
    resources: dict[str, int]
    seconds: float
    """How long it took to compile."""

    @property
    def fault(self) -> str | None:
        """Why it must not be used."""
        if self.resources["shared_bytes"] > SHARED_BYTES:
            return "exceeds the chip's shared memory"
        return next((fault for key, fault in _FAULTS.items() if self.resources.get(key)), None)


@cache
def compiler_version() -> str:
    """Triton's version. Raises NinodesError without Triton."""
    try:
        import triton
    except (ImportError, OSError) as error:
        raise NinodesError(f"Triton is not installed, or does not load ({error})") from error
    return str(triton.__version__)


@cache
def source_digest() -> str:
    """Of all the code that decides what a code object holds."""
    folder = Path(__file__).parent
    files = (*sorted(folder.glob("sources/*.py")), folder / "variants.py", folder / "worker.py")
    texts = (file.read_text("utf-8") for file in files)
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def compiled(
    variants: Sequence[Variant], target: str, folder: Path, checkpoint: Callable[[], None] = lambda: None
) -> list[Compiled]:
    """The variants from the cache, after compiling those that are absent or damaged. Raises NinodesError on failure."""
    missing = [variant for variant in variants if _read(variant, target, folder) is None]
    if missing:
        with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as scratch:
            # Line information holds this file's path, which would make the output differ between machines.
            settings = {"TRITON_CACHE_DIR": scratch, "TRITON_DISABLE_LINE_INFO": "1", "TRITON_INTERPRET": "0"}
            run_apart("worker", [target, scratch, *(variant.name for variant in missing)], settings, checkpoint)
            for variant in missing:
                _write(variant, target, folder, Path(scratch))
    return [entry for variant in variants if (entry := _read(variant, target, folder)) is not None]


def run_apart(module: str, arguments: Sequence[str], settings: dict[str, str], checkpoint: Callable[[], None]) -> None:
    """Run `main` of a module of this package in another process. Raises NinodesError if it fails, crashes or hangs."""
    run_main(f"kernels.{module}", f"the kernel {module}", arguments, settings, checkpoint, _TIMEOUT_SECONDS)


def _paths(variant: Variant, target: str, folder: Path) -> tuple[Path, Path, Path]:
    key = hashlib.sha256(f"{FORMAT} {source_digest()} {variant} {target} {compiler_version()}".encode()).hexdigest()
    stem = f"{variant.name}-{target}-{key[:16]}"
    return (
        folder / f"{stem}.{'cubin' if target.startswith('sm_') else 'hsaco'}",
        folder / f"{stem}.json",
        folder / f"{stem}.entry",
    )


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _write(variant: Variant, target: str, folder: Path, scratch: Path) -> None:
    binary, metadata, facts = (
        (scratch / f"{variant.name}.{part}").read_bytes() for part in ("binary", "metadata", "facts")
    )
    entry = {"format": FORMAT, "facts": facts.decode(), "sha256": _digest(binary, metadata, facts)}
    for path, data in zip(_paths(variant, target, folder), (binary, metadata, json.dumps(entry).encode()), strict=True):
        write_atomically(path, data)


def _read(variant: Variant, target: str, folder: Path) -> Compiled | None:
    binary, metadata, index = _paths(variant, target, folder)
    try:
        entry = json.loads(index.read_bytes())
        if entry["sha256"] != _digest(binary.read_bytes(), metadata.read_bytes(), entry["facts"].encode()):
            return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    resources = json.loads(entry["facts"])
    seconds = resources.pop("seconds")
    return Compiled(variant, binary, metadata, resources, seconds)
