"""Telling by its name that a node of another pack may write the workflow's settings into a picture.

A file does not say what a node reads. The switch asks the running ComfyUI instead.
"""

import re
from collections.abc import Iterator
from typing import Any

from .files import is_api_format
from .graph import graphs_in

_SAVES = re.compile(r"save|saving|meta[ _]?data", re.IGNORECASE)
_STOCK = re.compile(
    r"Save(Image(Advanced|(Text)?DataSetToFolder)?|Latent|Video|WEBM|Animated(PNG|WEBP)|SVGNode|Text|LoRA|GLB"
    r"|Audio(MP3|Opus|Advanced)?|3DAdvanced|GaussianSplat|PointCloud|TrainingDataset)"
    r"|(Checkpoint|ImageOnlyCheckpoint|CLIP|VAE|Model|Lora)Save"
)


def foreign_savers(workflow: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The id and the type of each."""
    if is_api_format(workflow):
        nodes = [(key, node.get("class_type", "")) for key, node in workflow.items()]
    else:
        nodes = [
            (node["id"], str(node.get("type")))
            for graph in graphs_in(workflow)
            for node in graph.nodes
            if (node.get("properties") or {}).get("cnr_id") != "comfy-core"
        ]
    yield from ((key, kind) for key, kind in nodes if _SAVES.search(kind) and not _STOCK.fullmatch(kind))
