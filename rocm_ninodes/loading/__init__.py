"""Model files: what they really are, and reading them in one copy."""
