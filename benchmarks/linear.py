"""The counts of the linear kernel's compiled loop, and the modelled traffic of its launch orders. Nothing is timed.

`python -m benchmarks.linear`, in the development venv.
"""

from .support import run_support

if __name__ == "__main__":
    run_support("linear_counts", simulated=False)
