"""Generators of the recorded evidence. `rocm-ninodes bench` makes the files in results/."""
