"""What a first run costs, races included, against stock's: on the paper clock, or timed on this CPU with --cpu.

`python -m benchmarks.first_runs [--cpu] [WORK ...]`, in the development venv.
"""

import argparse

from .support import run_support


def main() -> None:
    """Print a row for each work and size."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_runs", description=__doc__)
    parser.add_argument("works", nargs="*", help="the first words of the works to run; by default all")
    parser.add_argument("--cpu", action="store_true", help="time decodes and upscales on this CPU")
    arguments = parser.parse_args()
    run_support("first_runs", *arguments.works, simulated=not arguments.cpu)


if __name__ == "__main__":
    main()
