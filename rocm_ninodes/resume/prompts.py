"""A queued prompt as it is saved: with its picture's metadata, and without anybody's keys."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..workflows.kinds import Prompt
from ..workflows.twins import is_link
from .answers import digest

_KEPT_EXTRAS = ("extra_pnginfo", "preview_method")
"""A client may send anything else beside a prompt, such as a token."""
_SECRET_NAME = re.compile(r"(api|access|secret|private).?key$|(api|access|auth|hf).?token$|password$|secret$", re.I)
_DOUBTFUL_NAME = re.compile(r"(key|token|authorization)$", re.I)
_LIKE_A_TOKEN = re.compile(r"(Bearer )?(?=.*\d)[\w+/=:.-]{20,}")
_KNOWN_TOKEN = re.compile(r"(sk-|hf_|ghp_|r8_|AIza)[\w-]{30,}")
_UNMISTAKABLE = 16
"""A shorter secret, such as "none", may well be another node's ordinary value."""


def key_of(prompt: Prompt, outputs: Collection[str]) -> str:
    """The same for the same work, whatever the nodes' titles and places, and with or without its keys."""
    nodes = saved_form(prompt, {}, outputs)["request"]["prompt"]
    return digest({key: [node.get("class_type"), node["inputs"]] for key, node in nodes.items()}, sorted(outputs))


def saved_form(prompt: Prompt, extra: Mapping[str, Any], outputs: Collection[str]) -> dict[str, Any]:
    """A "request" for ComfyUI's POST /prompt, and whether it is "without_keys" that its nodes held."""
    nodes = {key: _as_sent(node) for key, node in prompt.items()}
    extras = {name: extra[name] for name in _KEPT_EXTRAS if name in extra}
    secrets = list(_secrets(prompt))
    for key, secret in secrets:
        for blanked in nodes if len(secret) >= _UNMISTAKABLE else [key]:
            nodes[blanked] = _blanked(nodes[blanked], secret)
        extras = _blanked(extras, secret, "" if len(secret) >= _UNMISTAKABLE else key.rpartition(":")[2])
    request = {"prompt": nodes, "extra_data": extras, "partial_execution_targets": list(outputs)}
    return {"request": request, "without_keys": bool(secrets)}


def _as_sent(node: Mapping[str, Any]) -> dict[str, Any]:
    """ComfyUI notes fingerprints in a node, and unwraps the lists that are no links."""
    inputs = {
        name: {"__value__": value} if isinstance(value, list) and not is_link(value) else value
        for name, value in node.get("inputs", {}).items()
    }
    return {name: value for name, value in node.items() if name != "is_changed"} | {"inputs": inputs}


def _secrets(prompt: Prompt) -> Iterator[tuple[str, str]]:
    """What has been typed into an input for a key, or into the text node that feeds one, each after its node's id."""
    for key, node in prompt.items():
        for name, value in node.get("inputs", {}).items():
            holder = value[0] if is_link(value) else key
            given = list(prompt.get(holder, {}).get("inputs", {}).values()) if is_link(value) else [value]
            if len(given) == 1 and isinstance(text := given[0], str) and text:
                is_likely = _DOUBTFUL_NAME.search(name) and _LIKE_A_TOKEN.fullmatch(text.strip())
                if is_likely or _SECRET_NAME.search(name) or _KNOWN_TOKEN.fullmatch(text.strip()):
                    yield holder, text


def _blanked(document: Any, secret: str, node: str = "") -> Any:
    """With a `node`, only within the node of that id. A picture's workflow repeats each value, without its name."""
    if isinstance(document, dict):
        node = "" if str(document.get("id")) == node else node
        return {name: _blanked(value, secret, node) for name, value in document.items()}
    if isinstance(document, list):
        return [_blanked(value, secret, node) for value in document]
    return "" if document == secret and not node else document
