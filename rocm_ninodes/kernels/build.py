"""`rocm-ninodes kernels build`: code objects for an AMD GPU, on a machine that need not have one."""

import hashlib
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from ..errors import NinodesError
from ..store import kernel_dir
from ..text import table, write_atomically
from .cache import FORMAT, compile_missing, compiler_version, read
from .operation import digest_of
from .ops import OPERATIONS, VARIANTS
from .shipped import MANIFEST


def build_all(target: str, out: Path | None, warm: bool) -> str:
    """Compile every variant, and return a table. `out` gets the usable code objects and a manifest of all."""
    if not re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}", target):
        raise NinodesError(f"--target is {target!r}. Name an AMD architecture, such as gfx1151.")
    if out is None and not warm:
        raise NinodesError("Give --out DIR to write the code objects, --warm to fill the nodes' cache, or both.")

    manifest = {
        "format": FORMAT,
        "target": target,
        "triton": compiler_version(),
        "source_sha256": digest_of(OPERATIONS),
    }
    kernels: list[dict[str, object]] = []
    rows = []
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as scratch:
        folder = kernel_dir() if warm else Path(scratch)
        failed = compile_missing(list(VARIANTS.values()), target, folder)
        if len(failed) == len(VARIANTS):
            raise NinodesError(f"No kernel compiles for {target}: {next(iter(failed.values()))['reason']}")
        for name, variant in VARIANTS.items():
            facts: dict[str, object] = {"name": name, "symbol": variant.operation.name, "warps": variant.setting.warps}
            facts["constants"] = dict(variant.constants)
            if (each := read(variant, target, folder)) is None:
                kernels.append({**facts, "rejected": "does not compile"})
                rows.append([name, "", "", "", "", "", failed[variant]["reason"]])
                continue
            binary, facts = each.binary.read_bytes(), facts | each.resources
            if each.fault:
                kernels.append({**facts, "rejected": each.fault})
            else:
                kernels.append({**facts, "file": f"{name}.hsaco", "sha256": hashlib.sha256(binary).hexdigest()})
                if out is not None:
                    write_atomically(out / f"{name}.hsaco", binary)
            counts = (each.resources.get(key, "") for key in ("vgpr_count", "shared_bytes", "wmma"))
            length = each.resources.get("instructions_per_100_wmma")
            loop = f"{length / 100:.1f}" if length else ""
            rows.append([name, f"{each.seconds:.2f} s", *map(str, counts), loop, each.fault or "ok"])
    if out is not None:
        _remove_outdated(out, {kernel.get("file") for kernel in kernels})
        write_atomically(out / MANIFEST, (json.dumps({**manifest, "kernels": kernels}, indent=1) + "\n").encode())
    return table(("variant", "compiled in", "registers", "shared bytes", "WMMA", "loop per WMMA", "verdict"), rows)


def _remove_outdated(out: Path, current: set[object]) -> None:
    """The code objects that an earlier build has written there, by its manifest, and this one has not."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        earlier = {
            (kernel.get("file"), kernel.get("sha256"))
            for kernel in json.loads((out / MANIFEST).read_bytes())["kernels"]
        }
        for path in out.glob("*.hsaco"):
            if path.name not in current and (path.name, hashlib.sha256(path.read_bytes()).hexdigest()) in earlier:
                path.unlink()
