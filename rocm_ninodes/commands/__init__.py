"""The parts of the commands that start a ComfyUI, or install into one."""
