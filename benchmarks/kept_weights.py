"""What kept weights save against today's stock: on the paper clock at full size, or timed on this CPU with --cpu.

`python -m benchmarks.kept_weights [--cpu]`, in the development venv.
"""

import argparse

from .support import run_support


def main() -> None:
    """Print a row for each format."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kept_weights", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="time shallower models on this CPU")
    on_cpu = parser.parse_args().cpu
    run_support("timed_weights" if on_cpu else "counted_weights", simulated=not on_cpu)


if __name__ == "__main__":
    main()
