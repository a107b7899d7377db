"""The engine behind the ROCm Ninodes nodes. It never imports ComfyUI.

This file imports only the standard library, so the modules that need no more work before torch is installed.
"""

__version__ = "0.3.0"
