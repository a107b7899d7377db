"""ROCm Ninodes: drop-in ComfyUI nodes for AMD gfx1151. Nothing is imported until ComfyUI asks for the nodes."""

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> object:
    """The extension that lists our nodes."""
    try:
        from .nodes.extension import Ninodes
    except Exception:
        import logging

        # ComfyUI would report the error without its traceback.
        logging.getLogger("rocm_ninodes").exception("ROCm Ninodes failed to load. It needs ComfyUI 0.16.3 or later.")
        raise
    return Ninodes()
