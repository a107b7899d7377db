"""The errors on trained weights, from which the bound of `mixed` is set: `python -m benchmarks.accuracy [EDGE]`.

It runs the real nodes on the CPU. "kernels" rounds as the kernels do on a GPU, through their references.
"""

import importlib
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rocm_ninodes.accuracy import error_of
from rocm_ninodes.text import table
from tools import environment, trained


class WideSums(TorchFunctionMode):
    """A GPU's convolution in bf16 sums in fp32. A CPU's does too, but may take minutes over it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and args[0].dtype == torch.bfloat16:
            return func(*(argument.float() for argument in args[:3]), *args[3:]).bfloat16()
        return func(*args, **kwargs or {})


def main() -> None:
    """Print the largest difference of each way: a decode's from stock's fp32, and an encode's from fp64."""
    sys.path.append(str(environment.ROOT / "tests" / "support"))
    host: Any = importlib.import_module("comfy_host")
    trained.fetch(environment.MODELS)
    vae = host.call("VAELoader", vae_name=trained.NAME)
    coarse = type(vae)(vae.get_sd(), dtype=torch.bfloat16)
    ours = [
        host.call("NinodesTuneVAE", vae=vae, precision=precision, tile_size=1024) for precision in ("auto", "mixed")
    ]
    truth, rows = host.pack("nodes.probe.measuring").in_fp64(vae), []
    for name, pixels in trained.pictures(int(sys.argv[1]) if sys.argv[1:] else 256).items():
        latent = truth.encode(pixels)
        for way, given, expected in (("decode", latent, vae.decode(latent)), ("encode", pixels, latent)):
            with WideSums():
                results = [getattr(model, way)(given) for model in (vae, coarse)]
            for path in (nullcontext(), host.reference_kernels()):
                with path:
                    results += [getattr(result, way)(given) for result in ours]
            rows.append([name, way, *(f"{error_of(result, expected).largest:.1e}" for result in results)])
            print(*rows[-1], file=sys.stderr)
    print(table(("picture", "", "stock fp32", "stock bf16", "auto", "mixed", "auto, kernels", "mixed, kernels"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
