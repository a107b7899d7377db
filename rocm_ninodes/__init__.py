"""The engine behind the ROCm Ninodes nodes. It never imports ComfyUI.

This file imports nothing, so the modules that need only the standard library work before torch is installed.
"""

__version__ = "0.1.0"
