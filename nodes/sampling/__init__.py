"""The nodes that take a MODEL, and their adapters."""
