"""`rocm-ninodes selftest`: every device path against its reference, with no models and no server."""
