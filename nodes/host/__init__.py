"""All that the pack knows of ComfyUI's insides and of torch's private names. `needs` lists it, and checks it once."""
