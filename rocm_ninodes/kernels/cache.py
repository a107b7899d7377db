"""Compiled kernels on disk, keyed by source, variant, target and compiler version."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..device.subprocess import PASSED, TrialVerdict, run_each
from ..errors import NinodesError
from ..text import write_atomically
from .operation import Variant

FORMAT = 1
SHARED_BYTES = 64 << 10
"""What one workgroup may use on RDNA and CDNA."""
_FAULTS = {
    "vgpr_spill_count": "spills vector registers",
    "sgpr_spill_count": "spills scalar registers",
    "private_segment_fixed_size": "needs scratch memory",
    "uses_dynamic_stack": "uses a dynamic stack",
}


@dataclass(frozen=True)
class Compiled:
    """A code object in the cache."""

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
        import torch  # noqa: F401  first, as in `compiler`
        import triton
    except (ImportError, OSError) as error:
        raise NinodesError(f"Triton is not installed, or does not load ({error})") from error
    return str(triton.__version__)


def compile_missing(
    variants: Sequence[Variant], target: str, folder: Path, checkpoint: Callable[[], None] = lambda: None
) -> dict[Variant, TrialVerdict]:
    """Compile the variants that are absent from the cache or damaged. Returns the verdicts of those that failed."""
    missing, failed = {variant.name: variant for variant in variants if read(variant, target, folder) is None}, {}
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-", ignore_cleanup_errors=True) as scratch:

        def keep(name: str, verdict: TrialVerdict) -> None:
            if verdict["status"] == PASSED:
                facts = {key: value for key, value in verdict.items() if key != "status"}
                _write(missing[name], target, folder, Path(scratch), json.dumps(facts))
            else:
                failed[missing[name]] = verdict

        # Line information holds the source's path, which would make the output differ between machines.
        settings = {"TRITON_CACHE_DIR": scratch, "TRITON_DISABLE_LINE_INFO": "1", "TRITON_INTERPRET": "0"}
        run_each("kernels.compiler", list(missing), [target, scratch], settings, checkpoint, keep)
    return failed


def _paths(variant: Variant, target: str, folder: Path) -> tuple[Path, Path, Path]:
    key = hashlib.sha256(f"{FORMAT} {variant.operation.digest} {target} {compiler_version()}".encode()).hexdigest()
    stem = f"{variant.name}-{target}-{key[:16]}"
    return (
        folder / f"{stem}.{'cubin' if target.startswith('sm_') else 'hsaco'}",
        folder / f"{stem}.json",
        folder / f"{stem}.entry",
    )


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _write(variant: Variant, target: str, folder: Path, scratch: Path, facts: str) -> None:
    binary, metadata = ((scratch / f"{variant.name}.{part}").read_bytes() for part in ("binary", "metadata"))
    entry = {"format": FORMAT, "facts": facts, "sha256": _digest(binary, metadata, facts.encode())}
    for path, data in zip(_paths(variant, target, folder), (binary, metadata, json.dumps(entry).encode()), strict=True):
        write_atomically(path, data)


def read(variant: Variant, target: str, folder: Path) -> Compiled | None:
    """A variant from the cache, or None if it is absent or damaged."""
    binary, metadata, index = _paths(variant, target, folder)
    try:
        entry = json.loads(index.read_bytes())
        if entry["sha256"] != _digest(binary.read_bytes(), metadata.read_bytes(), entry["facts"].encode()):
            return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    resources = json.loads(entry["facts"])
    seconds = resources.pop("seconds")
    return Compiled(binary, metadata, resources, seconds)
