"""One file for each architecture: its maths, and the record by which it is known."""
