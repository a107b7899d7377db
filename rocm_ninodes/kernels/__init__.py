"""Our GPU kernels, as a service for any caller. `ops` has one file for each, and `launch` makes them ready.

Triton is optional. Only `compiler` imports it at once.
"""
