"""The engine's convolutions as a service to any model, which is neither rewritten nor patched."""
