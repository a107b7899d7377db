"""The pack's logger, and the way it writes sizes."""

import logging

# A fixed name: ComfyUI imports a pack under its full path, so __name__ differs between installs.
logger = logging.getLogger("rocm_ninodes")

GB = 1 << 30


def size_text(count: float) -> str:
    """A byte count as MB or GB (powers of 1024, as in ComfyUI)."""
    return f"{count / GB:.2f} GB" if abs(count) >= GB else f"{count / (1 << 20):.1f} MB"
