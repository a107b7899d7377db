"""VAEs as functions of (weights, input, plan), tiled inside each layer."""
