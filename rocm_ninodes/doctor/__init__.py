"""What this machine is, and what its owner can do about it."""
