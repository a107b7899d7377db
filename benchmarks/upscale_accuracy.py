"""The errors of an upscale model against stock's fp32: `python -m benchmarks.upscale_accuracy FILE [EDGE]`.

It runs the real nodes on the CPU. "kernels" rounds as the kernels do on a GPU, through their references.
"""

import importlib
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from rocm_ninodes.accuracy import UPSCALE_PRECISIONS, error_of
from rocm_ninodes.text import table
from tools import environment, trained


def main() -> None:
    """Print the largest difference for each picture."""
    path, edge = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 96
    sys.path.append(str(environment.ROOT / "tests" / "support"))
    host: Any = importlib.import_module("comfy_host")
    host.folder_paths.add_model_folder_path("upscale_models", str(path.parent))
    model, rows = host.call("UpscaleModelLoader", model_name=path.name), []
    for name, image in trained.pictures(edge).items():
        expected, errors = host.call("ImageUpscaleWithModel", upscale_model=model, image=image), []
        for way in (nullcontext, host.reference_kernels):
            for precision in UPSCALE_PRECISIONS:
                with way():
                    result = host.call(
                        "NinodesImageUpscaleWithModel", upscale_model=model, image=image, precision=precision
                    )
                errors.append(f"{error_of(result, expected).largest:.1e}")
        rows.append([name, *errors])
    print(table(("picture", "auto", "mixed", "auto, kernels", "mixed, kernels"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
