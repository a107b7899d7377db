"""Instruments for benchmarks and tests. Only a server that `rocm-ninodes` starts for itself loads them."""
