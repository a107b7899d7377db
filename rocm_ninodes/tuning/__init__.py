"""Candidates for a piece of work, and the race that picks one. `Tuner.choose` is the one way in."""
