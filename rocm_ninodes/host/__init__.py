"""What the commands do with a ComfyUI from outside: install the pack in it, or run it as a server."""
