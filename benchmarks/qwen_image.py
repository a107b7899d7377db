"""Qwen-Image 2.1's VAE on the CPU, by the engine and by diffusers: `python -m benchmarks.qwen_image [EDGE]`.

It has the real width, with seeded weights. Run it in the development venv.
"""

import runpy
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from rocm_ninodes.accuracy import error_of
from rocm_ninodes.bench.gauges import measure_exactly
from rocm_ninodes.hardware import describe
from rocm_ninodes.layout import PACK
from rocm_ninodes.log import size_text
from rocm_ninodes.policy import policy_for
from rocm_ninodes.store import Store
from rocm_ninodes.text import table
from rocm_ninodes.vae.engine import run_plan
from rocm_ninodes.vae.networks import NETWORKS
from rocm_ninodes.vae.plan import Job, make_plan, weight_shapes

CPU, RUNS = torch.device("cpu"), 3


def by_engine(network: str, weights: dict[str, Tensor], clip: Tensor, store: Store) -> Tensor:
    """Pixels are clamped, as diffusers has them."""
    used = {name: weights[name] for name in NETWORKS[network].select(weights)}
    job = Job(network, weight_shapes(used), tuple(clip.shape), torch.float32, torch.float32, "cpu")
    output = run_plan(make_plan(job, policy_for(describe(CPU))), used, clip, CPU, store=store).output
    return output.clamp_(-1, 1) if network.endswith("decode") else output


def compared(sides: list[Callable[[], Tensor]]) -> list[str]:
    """The reference and ours, in turns after one run each to warm up."""
    expected, result = (side() for side in sides)
    readings = []
    for side in sides * RUNS:
        with measure_exactly(CPU) as reading:
            side()
        readings.append(reading)
    seconds = [median(reading.seconds for reading in readings[at::2]) for at in (0, 1)]
    peaks = [median(reading.peak_bytes for reading in readings[at::2]) for at in (0, 1)]
    costs = [f"{time:.1f} s, {size_text(peak)}" for time, peak in zip(seconds, peaks, strict=True)]
    ratios = [f"{seconds[0] / seconds[1]:.1f}x", f"{peaks[1] / peaks[0]:.2f}"]
    return [*costs, *ratios, f"{error_of(result, expected).largest:.1e}"]


def main() -> None:
    """Print a table."""
    edge, rows = int(sys.argv[1]) if sys.argv[1:] else 512, []
    support = runpy.run_path(str(PACK / "tests" / "support" / "qwen_image.py"))
    model, weights = support["reference"]()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for way, shape in (("decode", (edge // 16, edge // 16, 64)), ("encode", (edge, edge, 4))):
            clip = torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(0))
            ours = partial(by_engine, f"Qwen-Image 2.1 {way}", weights, clip, Store(Path(folder) / "races.json"))
            rows.append([way, *compared([partial(support[f"{way}d"], model, clip), ours])])
    print(table(("work", "diffusers", "ours", "speed", "memory", "largest difference"), rows))


if __name__ == "__main__":
    main()
