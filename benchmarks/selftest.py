"""What the self-test prints on a gfx1151 that has the paper clock's rates: `python -m benchmarks.selftest`."""

from .support import run_support

if __name__ == "__main__":
    run_support("counted_selftest")
