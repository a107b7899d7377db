"""Which ComfyUI this is."""

import hashlib
import importlib
import re
import sys
from functools import cache
from pathlib import Path


def host_version() -> str:
    """ComfyUI's version, or "" if it does not say."""
    try:
        return str(importlib.import_module("comfyui_version").__version__)
    except (ImportError, AttributeError):
        return ""


def is_older_than(*version: int) -> bool:
    """Whether ComfyUI says that it is."""
    return () < tuple(map(int, re.findall(r"\d+", host_version()))) < version


@cache
def host_identity() -> str:
    """Names the host's code for a race against it. An update between two releases changes the files alone."""
    modules = filter(None, map(sys.modules.get, ("comfy.ops", "comfy.sd", "comfy.ldm.modules.attention")))
    digest = hashlib.sha256(b"".join(Path(str(module.__file__)).read_bytes() for module in modules))
    return f"ComfyUI {host_version()} {digest.hexdigest()[:8]}"
