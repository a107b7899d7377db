"""Stock against ours in a real ComfyUI, which runs as another process."""
