"""Whole runs of the most used models, against today's stock, on the paper clock: the README's table. Nothing is timed.

`python -m benchmarks.models [MODEL...]`, in the development venv.
"""

import argparse
import json
from dataclasses import asdict

from rocm_ninodes.device.rates import Rates
from rocm_ninodes.host.server import Host
from tools import environment

from .support import run_support

_VAES = [f"vae/seeded_{name}_vae.safetensors" for name in ("flux", "wan", "ltx23")]


def main() -> None:
    """Print a row for each model."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help="the start of a model's name (default: all)")
    arguments, rates = parser.parse_args(), Rates()
    Host(environment.host()).write_seeded(environment.MODELS, _VAES)
    run_support("counted_models", json.dumps(asdict(rates)), *arguments.models)


if __name__ == "__main__":
    main()
