"""Compiling, in a process of its own so that a compiler's crash ends only that process."""

import json
import math
import re
import sys
import time
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from . import sources
from .assembly import loop_lengths
from .variants import ALIGNMENT, RETIRED, VARIANTS, Variant

_RESOURCES = ("vgpr_count", "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size", "uses_dynamic_stack")


def source_of(variant: Variant) -> Any:
    """A variant as Triton's compiler and launcher take it."""
    function = getattr(sources, variant.kernel)
    names = function.arg_names
    hints = {(index,): [["tt.divisibility", ALIGNMENT]] for index, name in enumerate(names) if variant.is_aligned(name)}
    return ASTSource(function, {name: variant.argument_type(name) for name in names}, variant.constants, hints)


def main() -> None:
    """`TARGET FOLDER NAME...`: for each variant write NAME.binary, NAME.metadata and last NAME.facts."""
    target, folder, *names = sys.argv[1:]
    if target.startswith("sm_"):
        gpu = GPUTarget("cuda", int(target[3:]), 32)
    else:
        gpu = GPUTarget("hip", target, 32 if int(target[3:-2]) >= 10 else 64)
    for variant in (each for name in names for each in (*VARIANTS, *RETIRED) if each.name == name):
        started = time.perf_counter()
        options = {"num_warps": variant.warps, "num_stages": variant.stages}
        compiled = triton.compile(source_of(variant), target=gpu, options=options)
        seconds, assembly = time.perf_counter() - started, compiled.asm.get("amdgcn", "")
        found = {key: re.search(rf"\.{key}:\s*(\w+)", assembly) for key in _RESOURCES}
        resources = {key: int(json.loads(match[1])) for key, match in found.items() if match}
        resources.update(shared_bytes=compiled.metadata.shared, wmma=assembly.count("v_wmma"))
        if lengths := loop_lengths(assembly):
            resources["instructions_per_100_wmma"] = math.ceil(100 * max(lengths))
        metadata = get_cache_manager(compiled.hash).get_file(f"{variant.kernel}.json")
        Path(folder, f"{variant.name}.binary").write_bytes(compiled.kernel)
        Path(folder, f"{variant.name}.metadata").write_bytes(Path(metadata).read_bytes())
        Path(folder, f"{variant.name}.facts").write_text(json.dumps({"seconds": seconds, **resources}), "ascii")
