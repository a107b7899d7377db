"""The algorithms for a 3x3 convolution. None of them knows an architecture."""
