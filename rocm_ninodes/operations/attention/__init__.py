"""Attention: its exact rewrites, our fused kernel, and the routing of a model's calls to the winner."""
