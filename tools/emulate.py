"""Run each kernel's compiled gfx1151 code on an emulator, against its reference: `python -m tools.emulate [NAME...]`.

A NAME is the start of a variant's. Run it in the development venv.
"""

import importlib
import os
import sys
from typing import Any

import torch

from rocm_ninodes.kernels import trial
from rocm_ninodes.kernels.operation import Variant
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.kernels.shipped import FOLDER

from .environment import ROOT


def emulated(variant: Variant) -> Any:
    """A launch, whose `count` holds how often each instruction ran and met a bank conflict."""
    from rocm_ninodes.kernels.compiler import compile_for

    compiled, kinds = compile_for(variant, "gfx1151"), list(map(variant.argument_type, variant.operation.parameters))
    if compiled.kernel != (FOLDER / f"{variant.name}.hsaco").read_bytes():
        raise SystemExit(f"{variant.name} is not the shipped one: run `kernels build` first.")
    rdna = importlib.import_module("rdna")
    return rdna.launcher(compiled.asm["amdgcn"], variant.setting.warps, compiled.metadata.shared, kinds)


def main() -> None:
    """It stops at the first that is wrong."""
    sys.path.append(str(ROOT / "tests" / "support"))
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # as the cache and `kernels build` have it
    for name in (variant for variant in VARIANTS if variant.startswith(tuple(sys.argv[1:]) or "")):
        launch = emulated(VARIANTS[name])
        trial.check(VARIANTS[name], launch, torch.device("cpu"))
        conflicts = {key[1]: count for key, count in launch.count.items() if isinstance(key, tuple)}
        steps = launch.count.total() - sum(conflicts.values())
        in_loops = sum(count for place, count in conflicts.items() if launch.is_in_a_loop(place))
        banks = f"wide accesses met {in_loops} bank conflicts in loops, and {sum(conflicts.values())} in all"
        print(f"{name}: right, in {steps:,} instructions; {banks}", flush=True)


if __name__ == "__main__":
    main()
