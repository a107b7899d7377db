"""The nodes that load files, and their adapters."""
