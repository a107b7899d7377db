"""All that we ask of Triton. It compiles in a child process, so that a compiler's crash ends only that."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

# isort: off
import torch  # before Triton, which on Windows would otherwise load another HIP runtime than torch's
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import get_cache_manager

# isort: on
from ..device.subprocess import work_through
from ..device.trials import verdict_of
from . import operation
from .assembly import loop_lengths
from .operation import ALIGNMENT, SMALL_TENSORS, Grid, Variant, callees, constexpr
from .ops import VARIANTS

_RESOURCES = ("vgpr_count", "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size", "uses_dynamic_stack")
_TYPES = {
    name: tl.constexpr if member == constexpr else tl.tensor
    for name, member in vars(operation).items()
    if hasattr(member, "__metadata__")
}


@cache
def jitted(function: Callable[..., Any]) -> Any:
    """A source as Triton takes it. It sees `tl` and the sources that it calls, and nothing else of its module."""
    scope = {"__name__": function.__module__, "tl": tl, **_TYPES}
    scope["INTERPRETED"] = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
    scope |= {name: jitted(callee) for name, callee in callees(function).items()}
    copy = FunctionType(function.__code__, scope, function.__name__)
    copy.__annotations__ = {
        name: tl.constexpr for name, annotation in function.__annotations__.items() if annotation == constexpr
    }
    return triton.jit(copy)


def launcher(variant: Variant, binary: Path | None = None, metadata: Path | None = None) -> Callable[..., None]:
    """Through Triton's own launcher. Without files it is for the interpreter."""
    kernel = jitted(variant.operation.source)
    if binary and metadata:
        kernel = CompiledKernel(_source(variant), {path.name: str(path) for path in (binary, metadata)}, binary.stem)
        kernel[1, 1, 1]  # loads the code object onto the device now, and not at the first launch
    constants = tuple(variant.constants.values())

    def launch(grid: Grid, *arguments: object) -> None:
        kernel[grid](*arguments, *constants)

    return launch


def compile_for(variant: Variant, target: str) -> Any:
    """Triton's compiled kernel, with its assembly."""
    if target.startswith("sm_"):
        gpu = GPUTarget("cuda", int(target[3:]), 32)
    else:
        gpu = GPUTarget("hip", target, 32 if int(target[3:-2]) >= 10 else 64)
    options = {
        "num_warps": variant.setting.warps,
        "num_stages": variant.setting.stages,
        **dict(variant.setting.options),
    }
    return triton.compile(_source(variant), target=gpu, options=options)


def _source(variant: Variant) -> Any:
    declared = variant.operation.arguments
    hints = {
        (at,): [["tt.divisibility", ALIGNMENT]] for at, argument in enumerate(declared.values()) if argument.aligned
    }
    if SMALL_TENSORS in variant.setting.options:
        for at in (at for at, argument in enumerate(declared.values()) if argument.kind.startswith("*")):
            hints.setdefault((at,), []).append(["tt.pointer_range", 32])
    types = {name: variant.argument_type(name) for name in declared}
    return ASTSource(jitted(variant.operation.source), types, dict(variant.constants), hints)


def _write(variant: Variant, target: str, folder: Path) -> dict[str, float]:
    started = time.perf_counter()
    compiled = compile_for(variant, target)
    seconds, assembly = time.perf_counter() - started, compiled.asm.get("amdgcn", "")
    found = {key: re.search(rf"\.{key}:\s*(\w+)", assembly) for key in _RESOURCES}
    resources = {key: int(json.loads(match[1])) for key, match in found.items() if match}
    resources.update(shared_bytes=compiled.metadata.shared, wmma=assembly.count("v_wmma"))
    if lengths := loop_lengths(assembly):
        resources["instructions_per_100_wmma"] = math.ceil(100 * max(lengths))
    metadata = get_cache_manager(compiled.hash).get_file(f"{variant.operation.name}.json")
    (folder / f"{variant.name}.binary").write_bytes(compiled.kernel)
    (folder / f"{variant.name}.metadata").write_bytes(Path(metadata).read_bytes())
    return {"seconds": seconds, **resources}


def main(target: str, folder: str) -> None:
    """In a child process: write NAME.binary and NAME.metadata for each variant. Its verdict has the resources."""
    cpu = torch.device("cpu")
    work_through(lambda name, _: verdict_of(partial(_write, VARIANTS[name], target, Path(folder)), cpu), lambda: True)
