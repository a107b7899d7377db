"""Record the ledger's traces from real runs: `python -m benchmarks.record [ID...]`, in the development venv.

The id "unchanged" records the runs of unchanged code that the regression gate is tested on.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from rocm_ninodes.bench.gauges import measure_exactly
from rocm_ninodes.doctor.findings import machine_metrics
from rocm_ninodes.hardware import describe
from rocm_ninodes.ledger.arithmetic import sample_of
from rocm_ninodes.ledger.trace import Trace, write_trace
from rocm_ninodes.ledger.tracer import Tracer
from tools import environment

from .pairs import CPU, PAIRS, Pair

FOLDER = Path(__file__).parent
_RUNS, _UNCHANGED_RUNS = 7, 120


def main() -> None:
    """Record the named entries, or all."""
    sys.path.insert(0, str(environment.host()))
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    torch.manual_seed(0)
    processor = re.sub(r"\((R|TM)\)| Processor| @", "", describe(CPU).name)
    peaks, device = _peaks(), f"{processor}, {torch.get_num_threads()} threads"
    with torch.inference_mode():
        for name in sys.argv[1:] or [*PAIRS, "unchanged"]:
            with PAIRS["winograd-convolution" if name == "unchanged" else name]() as pair:
                if name == "unchanged":
                    stock, ours = ([round(run[0], 4) for run in side] for side in _alternate(pair, _UNCHANGED_RUNS))
                    record = {"format": 1, "device": device, "work": pair.description, "stock": stock, "ours": ours}
                    (FOLDER / "unchanged_runs.json").write_text(json.dumps(record) + "\n", encoding="utf-8")
                else:
                    _record(name, pair, {"device": device, "torch": torch.__version__, "peaks": peaks})


def _record(name: str, pair: Pair, metadata: dict[str, object]) -> None:
    folder, metrics = FOLDER / "fixtures" / name, []
    folder.mkdir(parents=True, exist_ok=True)
    sides = {"baseline": pair.baseline, "optimized": pair.optimized}
    for (side, work), runs in zip(sides.items(), _alternate(pair, _RUNS), strict=True):
        with Tracer() as tracer:
            result = work()
        own: dict[str, object] = {
            "output_shape": list(result.shape),
            "metrics": {**machine_metrics(describe(CPU)), **pair.metrics},
            "arithmetic": tracer.digest(),
        }
        trace = Trace({**metadata, **own}, tracer.operations, runs, sample_of(result))
        write_trace(folder / f"{side}.db", trace)
        metrics.append(trace.metrics())
    method = f"Seeded weights, fp32, on {metadata['device']}. Recorded by `python -m benchmarks.record {name}`."
    (folder / "description.md").write_text(f"# {name}\n\n{pair.description}\n\n{method}\n", encoding="utf-8")
    print(
        name,
        {key: round(metrics[0][key] / max(metrics[1][key], 1e-9), 2) for key in ("seconds", "peak_bytes", "flops")},
    )


def _alternate(pair: Pair, runs: int) -> list[list[tuple[float, int]]]:
    """Each side's seconds and peak bytes, after one run to warm up."""
    sides: list[list[tuple[float, int]]] = [[], []]
    for _ in range(runs + 1):
        for side, work in zip(sides, (pair.baseline, pair.optimized), strict=True):
            pair.before_each()
            with measure_exactly(CPU) as reading:
                work()
            side.append((reading.seconds, reading.peak_bytes))
    return [side[1:] for side in sides]


def _peaks() -> dict[str, float]:
    """The best rates seen for a convolution and for a copy that stays in the cache."""

    def best(work: Callable[[], Tensor]) -> float:
        seconds = []
        for _ in range(200):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    image, filters = torch.randn(1, 64, 64, 256).permute(0, 3, 1, 2), torch.randn(256, 3, 3, 256).permute(0, 3, 1, 2)
    source, target = torch.randn(2, 1 << 17)
    return {
        "flops": 2 * 62 * 62 * filters.numel() / best(lambda: torch.nn.functional.conv2d(image, filters)),
        "bytes_moved": 2 * source.nbytes / best(lambda: target.copy_(source)),
    }


if __name__ == "__main__":
    main()
