"""Recording what the nodes were given, and replaying it without ComfyUI. `reader.load_capture` opens a file."""
