"""Whole runs of the most used models, against a slow and a fast stock, on the paper clock. Nothing is timed.

`python -m benchmarks.models [MODEL...] [--rates FILE]`, in the development venv.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from rocm_ninodes.commands.server import Host
from rocm_ninodes.device.rates import Rates
from rocm_ninodes.errors import NinodesError
from rocm_ninodes.selftest.rates import read_rates
from rocm_ninodes.text import printable
from tools import environment

from .support import run_support

_BASELINES = {
    "slow": (Rates(linear=24.5e12, stock_attention=15e12), 29e12),
    "fast": (Rates(linear=33e12, stock_attention=28e12), 42e12),
}
"""The usual and the best that owners report for stock, each with the rate of ComfyUI's int8 kernel."""
_VAES = [f"vae/seeded_{name}_vae.safetensors" for name in ("flux", "wan", "ltx23")]


def main() -> None:
    """Print a row for each model."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help="the start of a model's name (default: all)")
    parser.add_argument("--rates", type=Path, metavar="FILE", help="a self-test's file, whose rates are then used")
    arguments = parser.parse_args()
    try:
        measured = read_rates(arguments.rates) if arguments.rates else {}
    except NinodesError as error:
        parser.error(printable(str(error)))
    baselines = _BASELINES
    if measured:
        rates = Rates(**measured)
        baselines = {"that machine's": (rates, rates.linear)}
        assumed = ", ".join(name for name in asdict(rates) if name not in measured) or "none"
        print(f"A prediction from that machine's rates. Those that are still assumed: {assumed}.", flush=True)
    Host(environment.host()).write_seeded(environment.MODELS, _VAES)
    listed = {name: (asdict(rates), int8_rate) for name, (rates, int8_rate) in baselines.items()}
    run_support("counted_models", json.dumps(listed), *arguments.models)


if __name__ == "__main__":
    main()
