"""Instruments for benchmarks and tests. Only a server that `rocm-ninodes` starts for itself loads them."""

import gc

gc.freeze()  # each measurement starts with a collection, which would take 0.4 s to go through ComfyUI's imports
