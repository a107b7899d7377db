from comfy_fixtures import *  # noqa: F403
from places import COMFYUI, lacks

if lacks("ComfyUI", (COMFYUI / "main.py").is_file()):
    collect_ignore_glob = ["*"]
