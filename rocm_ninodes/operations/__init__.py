"""Attention, linear layers, convolutions and matrix products, for any model. Each has candidates, which race."""
