"""Fused Triton kernels for the VAE. Triton is optional, and only `sources` and `worker` import it at once."""
