"""Workflows saved with the earlier rocm-ninodes pack run without it."""

from typing import Any

import nodes as stock
from comfy_api.latest import ComfyAPI, io
from server import PromptServer

from ..rocm_ninodes.log import logger
from ..rocm_ninodes.workflows.convert import upgrade_api_node
from ..rocm_ninodes.workflows.legacy import SUCCESSORS


async def register_replacements() -> None:
    """Offer the replacements to the UI, and apply them to every prompt that reaches the server."""
    if (server := getattr(PromptServer, "instance", None)) is None:
        return  # ComfyUI is used as a library
    server.add_on_prompt_handler(_upgrade_prompt)
    for old, successor in SUCCESSORS.items():
        replacement = io.NodeReplace(
            new_node_id=successor.node,
            old_node_id=old,
            old_widget_ids=list(successor.widgets),
            input_mapping=[{"new_id": new, "old_id": name} for name, new in successor.carried.items()],
            output_mapping=[{"new_idx": index, "old_idx": index} for index in range(successor.outputs)],
        )
        await ComfyAPI().node_replacement.register(replacement)


def _upgrade_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI's own replacement would raise on a node without `_meta`, and on an optional input that is missing."""
    prompt = request.get("prompt")
    for node in prompt.values() if isinstance(prompt, dict) else ():
        old = node.get("class_type") if isinstance(node, dict) and isinstance(node.get("inputs"), dict) else None
        if not isinstance(old, str) or old in stock.NODE_CLASS_MAPPINGS:
            continue
        if upgrade_api_node(node) is not None:
            logger.info("%s of the earlier rocm-ninodes pack runs as %s.", old, node["class_type"])
    return request
