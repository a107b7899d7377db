"""Comparing the open workflow with stock, in the running ComfyUI."""
