"""What a launch of a shipped kernel costs the host besides HIP's own call: `python -m benchmarks.launch`, on Linux.

A C function that does nothing stands in for HIP, and constants for torch's three C calls that need a device.
"""

import ctypes
import ctypes.util
import timeit
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from rocm_ninodes.kernels import hip, shipped
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.text import table

_CALLS = 20_000


def main() -> None:
    """For the first variant of each operation, with its grid worked out from named arguments as in a run."""
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    rows = []
    runtime = SimpleNamespace(**dict.fromkeys(hip.SIGNATURES, library["fegetround"]))  # it returns 0
    for name, (_, *arguments) in hip.SIGNATURES.items():
        getattr(runtime, name).argtypes = arguments
    with (
        mock.patch.object(hip, "runtime", return_value=runtime),
        mock.patch.multiple(torch.cuda, _exchange_device=abs, _maybe_exchange_device=abs),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", abs, create=True),
    ):
        for variant in {variant.operation: variant for variant in reversed(VARIANTS.values())}.values():
            kernels = Kernels({variant: shipped.load(variant, torch.device("cuda", 0))})
            trials = variant.operation.trials(variant, lambda **shapes: {k: torch.ones(v) for k, v in shapes.items()})
            seconds = min(timeit.repeat(partial(kernels.run, variant, **next(trials)), number=_CALLS, repeat=5))
            rows.append(
                [variant.operation.name, str(len(variant.operation.parameters)), f"{seconds / _CALLS * 1e6:.1f}"]
            )
    print(table(("kernel", "arguments", "microseconds"), rows))


if __name__ == "__main__":
    main()
