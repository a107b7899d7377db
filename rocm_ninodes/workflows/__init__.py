"""Workflow files, and swapping nodes in them."""
