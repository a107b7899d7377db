"""Commands for a clone of the repository. They need only the standard library to start."""
