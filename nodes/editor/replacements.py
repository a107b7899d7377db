"""Workflows saved with the earlier rocm-ninodes pack run without it."""

from typing import Any

import nodes as stock
from comfy_api.latest import ComfyAPI, io

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.workflows.convert import upgrade_api_node
from ...rocm_ninodes.workflows.legacy import ONLY_DISPLAY, SUCCESSORS
from ...rocm_ninodes.workflows.removal import remove_api_node


async def register_replacements() -> None:
    """Tell ComfyUI and web/legacy.js what replaces each old node."""
    for old, successor in SUCCESSORS.items():
        replacement = io.NodeReplace(
            new_node_id=successor.node,
            old_node_id=old,
            old_widget_ids=list(successor.widgets),
            input_mapping=[{"new_id": new, "old_id": name} for name, new in successor.carried.items()],
            output_mapping=[{"new_idx": index, "old_idx": index} for index in range(successor.outputs)],
        )
        await ComfyAPI().node_replacement.register(replacement)


def upgrade_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI's own replacement would raise on a node without `_meta`, and on an optional input that is missing."""
    prompt = request.get("prompt")
    if not isinstance(prompt, dict):
        return request
    well_formed = [
        key for key, node in prompt.items() if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
    ]
    may_remove = len(well_formed) == len(prompt)
    for key in (key for key in well_formed if key in prompt):
        old = prompt[key].get("class_type")
        if not isinstance(old, str) or old in stock.NODE_CLASS_MAPPINGS:
            continue
        if old in ONLY_DISPLAY and may_remove:
            remove_api_node(prompt, key)
            logger.info("%s of the earlier rocm-ninodes pack only displays text, and is left out.", old)
        elif upgrade_api_node(prompt[key]) is not None:
            logger.info("%s of the earlier rocm-ninodes pack runs as %s.", old, prompt[key]["class_type"])
    return request
