"""Upscale models, with our convolutions."""
