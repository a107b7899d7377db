"""Saved runs: their files, and going on from them."""
