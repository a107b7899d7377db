"""Large linear layers: our kernel, the other exact forms, and the choice among them."""
