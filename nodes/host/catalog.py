"""What this ComfyUI knows of each kind of node, as plain data."""

from dataclasses import replace
from functools import cache
from typing import Any

import nodes as stock

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.workflows.kinds import Kind
from .foreign import pack_of


def kind_of(name: str) -> Kind | None:
    """By a node's `class_type`. None if it is not installed."""
    return _described(name, node) if (node := stock.NODE_CLASS_MAPPINGS.get(name)) else None


def title_of(name: str) -> str:
    """What the editor calls a node of this `class_type`."""
    return str(stock.NODE_DISPLAY_NAME_MAPPINGS.get(name) or name)


@cache
def _described(name: str, node: Any) -> Kind:
    """Once for each class, because asking for its inputs may read folders."""
    is_output, paid = (bool(getattr(node, flag, False)) for flag in ("OUTPUT_NODE", "API_NODE"))
    kind = Kind(title_of(name), pack_of(node), is_output=is_output, paid=paid)
    try:
        declared = node.INPUT_TYPES()
        specs = {**declared.get("required", {}), **declared.get("optional", {})}
        inputs = {key: _type_name(spec[0]) for key, spec in specs.items()}
        outputs = tuple(map(_type_name, getattr(node, "RETURN_TYPES", None) or ()))
        lazy = frozenset(
            key for key, spec in specs.items() if spec[1:] and isinstance(spec[1], dict) and spec[1].get("lazy")
        )
    except Exception as error:  # another pack's code, which may declare anything
        logger.info("ROCm Ninodes cannot read the inputs of %s (%r).", name, error)
        return kind
    return replace(kind, outputs=outputs, inputs=inputs, lazy=lazy)


def _type_name(declared: object) -> str:
    """As a plain string: packs use enums, and strings that claim to equal every other."""
    return "".join(declared) if isinstance(declared, str) else "COMBO"
