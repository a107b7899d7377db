"""The ledger of proven optimizations, and the gates that prove it from recorded traces."""
