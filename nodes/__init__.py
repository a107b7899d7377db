"""The nodes: the only shipped code that imports ComfyUI."""
