"""The algorithms for a 3x3 convolution, and the routing of a model's calls to the winner."""
