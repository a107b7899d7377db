"""Saving a long prompt while it runs, and resuming it."""
