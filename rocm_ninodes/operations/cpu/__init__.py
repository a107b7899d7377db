"""The candidates and helpers that serve only a CPU."""
