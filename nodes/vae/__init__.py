"""The nodes that take a VAE, and their adapters."""
