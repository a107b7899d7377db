"""What this ComfyUI knows of each kind of node, as plain data."""

from dataclasses import replace
from functools import cache
from typing import Any

import nodes as stock

from ..rocm_ninodes.log import logger
from ..rocm_ninodes.workflows.kinds import OTHER_PACK, OUR_PACK, STOCK_PACK, Kind
from ..rocm_ninodes.workflows.twins import PREFIX, WIDGETS
from .foreign import home_of

_OURS = __name__.removesuffix("catalog")


def kind_of(name: str) -> Kind | None:
    """By a node's `class_type`. None if it is not installed."""
    if (node := stock.NODE_CLASS_MAPPINGS.get(name)) is None:
        return None
    kind = _described(name, node)
    return replace(kind, twin_objection=_twin_objection(name, node)) if name in WIDGETS else kind


@cache
def _described(name: str, node: Any) -> Kind:
    """Once for each class, because asking for its inputs may read folders."""
    title, is_output = (
        str(stock.NODE_DISPLAY_NAME_MAPPINGS.get(name) or name),
        bool(getattr(node, "OUTPUT_NODE", False)),
    )
    kind = Kind(title, _pack_of(node.__module__), is_output=is_output, paid=bool(getattr(node, "API_NODE", False)))
    try:
        declared = node.INPUT_TYPES()
        specs = {**declared.get("required", {}), **declared.get("optional", {})}
        inputs = {key: _type_name(spec[0]) for key, spec in specs.items()}
        hidden = {
            _type_name(each[0] if isinstance(each, tuple) else each) for each in declared.get("hidden", {}).values()
        }
        outputs = tuple(map(_type_name, getattr(node, "RETURN_TYPES", None) or ()))
        lazy = frozenset(key for key, spec in specs.items() if len(spec) > 1 and _is_lazy(spec[1]))
    except Exception as error:  # another pack's code, which may declare anything
        logger.info(
            "ROCm Ninodes cannot read the inputs of %s (%r), and assumes that it reads the prompt.", name, error
        )
        return replace(kind, reads_prompt=True)
    # Some savers ask for no hidden input, and get the prompt from a hook in ComfyUI's executor.
    saves_pictures = is_output and any(each in ("IMAGE", "VIDEO") for each in inputs.values())
    reads_prompt = saves_pictures or "PROMPT" in hidden or "DYNPROMPT" in hidden
    return replace(kind, outputs=outputs, inputs=inputs, reads_prompt=reads_prompt, lazy=lazy)


def _type_name(declared: object) -> str:
    """As a plain string: packs use enums, and strings that claim to equal every other."""
    return "".join(declared) if isinstance(declared, str) else "COMBO"


def _is_lazy(options: object) -> bool:
    return isinstance(options, dict) and bool(options.get("lazy"))


def _pack_of(module: str) -> str:
    if module.startswith(_OURS):
        return OUR_PACK
    # ComfyUI imports its extra nodes under their full paths.
    if module == "nodes" or "comfy_extras" in module or "comfy_api_nodes" in module:
        return STOCK_PACK
    return OTHER_PACK


def _twin_objection(name: str, node: Any) -> str | None:
    method = getattr(node, "execute", None) or getattr(node, getattr(node, "FUNCTION", ""), None)
    if _pack_of(node.__module__) != STOCK_PACK or _pack_of(home_of(method)) != STOCK_PACK:
        return "another pack has changed that node"
    if not _covers(stock.NODE_CLASS_MAPPINGS[PREFIX + name], node):
        return "this ComfyUI's node has an input or an output that its ROCm twin lacks"
    return None


@cache
def _covers(twin: Any, node: Any) -> bool:
    ours, theirs = ({*each["required"], *each.get("optional", ())} for each in (twin.INPUT_TYPES(), node.INPUT_TYPES()))
    return theirs <= ours and list(twin.RETURN_TYPES) == list(node.RETURN_TYPES)
