"""The switch's one monkeypatch: two attributes of stock's node classes, while a prompt may need them.

Each answers as ours only to ComfyUI's executor, and only in a prompt that was queued with an active setting. A pack
that calls, subclasses or wraps a stock node meets what was there before.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import nodes as stock
from comfy_api.latest import io

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.policy import MIXED
from ...rocm_ninodes.workflows.twins import LOADERS, SWITCHED
from ..host.execution import FINGERPRINT, is_within_a_node, running_node
from ..run import life
from ..run.life import Life
from . import dispatch

_ABSENT: Any = object()
_installed: list["_Override"] = []
reached: set[str] = set()
"""The stock nodes that ComfyUI has run through the switch since it started."""


class _Override:
    """A descriptor. `ours` gets the stock id, the prompt's life, stock's method and the inputs."""

    def __init__(self, name: str, node: type, attribute: str, ours: Callable[..., Any]) -> None:
        self.name = name
        self.node = node
        self.attribute = attribute
        self.ours = ours
        self.hidden = vars(node).get(attribute, _ABSENT)
        self.is_new = not hasattr(node, attribute)

    def __get__(self, instance: Any, owner: type) -> Any:
        prompt = life.running() if owner is self.node and not is_within_a_node() else None
        if prompt is None or not prompt.setting.fingerprint(self.name):
            return self._stocks(instance, owner)

        def method(bound: Any, /, *arguments: Any, **inputs: Any) -> Any:
            if self.is_new:
                return self.ours(self.name, prompt, None, inputs)
            stocks = self._stocks(None, bound) if isinstance(bound, type) else self._stocks(bound, owner)
            return stocks(*arguments, **inputs) if arguments else self.ours(self.name, prompt, stocks, inputs)

        return MethodType(method, owner if instance is None else instance)

    def _stocks(self, instance: Any, owner: type) -> Any:
        if self.hidden is _ABSENT:
            return getattr(super(self.node, owner if instance is None else instance), self.attribute)
        return self.hidden.__get__(instance, owner) if hasattr(self.hidden, "__get__") else self.hidden

    @property
    def in_place(self) -> bool:
        """Another pack may have put its own there since."""
        return vars(self.node).get(self.attribute) is self


def install() -> None:
    """Install the overrides, on top of any other pack's."""
    for name in SWITCHED & stock.NODE_CLASS_MAPPINGS.keys():
        node = stock.NODE_CLASS_MAPPINGS[name]
        for attribute, ours in ((node.FUNCTION, _run), (_fingerprint_method(node), _fingerprint)):
            is_installed = isinstance(vars(node).get(attribute), _Override)
            if not is_installed and not inspect.iscoroutinefunction(getattr(node, attribute, None)):
                _installed.append(_Override(name, node, attribute, ours))
                setattr(node, attribute, _installed[-1])


def uninstall() -> bool:
    """Put stock's attributes back. Returns whether there was anything to do."""
    were_installed = bool(_installed)
    while _installed:
        if (override := _installed.pop()).in_place:
            delattr(override.node, override.attribute)
            if override.hidden is not _ABSENT:
                setattr(override.node, override.attribute, override.hidden)
    return were_installed


def _fingerprint_method(node: Any) -> str:
    """The name of the method that ComfyUI asks."""
    own = issubclass(node, io.ComfyNode) and node.__mro__[: node.__mro__.index(io.ComfyNode)]
    return "fingerprint_inputs" if own and any("fingerprint_inputs" in vars(kind) for kind in own) else "IS_CHANGED"


def _run(name: str, prompt: Life, stocks: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """Run a node under the part of the setting that ComfyUI's cache knows of."""
    if not prompt.is_switched:
        return stocks(**inputs)
    reached.add(name)
    if not life.is_fingerprinted():
        if name in LOADERS:  # its model would stay tuned in the cache, after the switch has gone off
            return stocks(**inputs)
        if prompt.setting.forecast or prompt.setting.precision == MIXED:
            logger.info("%s runs inside another pack's node, so it gets no forecast steps and no mixed.", name)
    return dispatch.run(name, life.for_current_node(), stocks, inputs)


def _fingerprint(name: str, prompt: Life, stocks: Callable[..., Any] | None, inputs: dict[str, Any]) -> Any:
    """So that ComfyUI's cache tells on from off."""
    watch = life.watched()
    if watch and not prompt.is_switched and (current := running_node()):
        prompt.is_switched = True
        # ComfyUI takes a fingerprint that it finds in a node, which spares it a call for each.
        names = (override.name for override in _installed if override.is_new and override.in_place)
        plain = {name: prompt.setting.fingerprint(name) for name in names}
        for node in () if watch.reached else current.prompt.values():
            if (value := plain.get(node["class_type"])) and FINGERPRINT not in node:
                node[FINGERPRINT] = [value]
                watch.fingerprinted.append(node)
    ours = prompt.setting.fingerprint(name)
    return life.fingerprint((ours, stocks(**inputs)) if stocks else ours)
