"""The prompt handler of the switch."""

from typing import Any

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.text import printable
from ...rocm_ninodes.workflows.comparing import is_comparison
from ...rocm_ninodes.workflows.switching import switch
from ..catalog import kind_of
from . import setting

KEY = "rocm_ninodes_switch"
"""In a request's `extra_data`, which ComfyUI keeps in its history: what the switch did, for the report."""
FORMAT = 1


def switch_prompt(request: Any) -> Any:
    """Only the prompt changes. The `workflow` that a saved picture holds lies elsewhere in the request."""
    if not isinstance(request, dict) or not isinstance(extra := request.get("extra_data", {}), dict):
        return request
    extra.pop(KEY, None)  # of an earlier run, if this one is queued from the history
    prompt, now = request.get("prompt"), setting.current()
    if not now.on or not isinstance(prompt, dict) or is_comparison(prompt):
        return request
    result = switch(prompt, kind_of, now.precision)
    if result.note:
        logger.info("%s", printable(result.note))
    request["prompt"] = result.prompt
    request["extra_data"] = {**extra, KEY: {"format": FORMAT, "changed": result.changed, "note": result.note}}
    return request
