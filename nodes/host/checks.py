"""A part of the pack, what it needs of the host, and whether the host has that."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import CodeType
from typing import Any

from .version import is_older_than

Names = Mapping[str, str]
"""By module: functions, attributes, parameters and keys that its code must mention, with spaces between them."""


@dataclass(eq=False)
class Service:
    """A speed-up or a service. If the host lacks anything that it needs, it is off and all else works."""

    title: str
    """As it reads in a sentence for the user."""
    needs: Names
    since_0_30: Names = field(default_factory=dict)
    """What older hosts never had. Its absence from a newer one means that it has been changed."""
    builds_on: Sequence["Service"] = ()
    behaves: Callable[[], bool] = lambda: True
    """Tries what names cannot show."""

    @cached_property
    def lack(self) -> str | None:
        """Why it is off, or None. It is found once."""
        if inherited := next(filter(None, (service.lack for service in self.builds_on)), None):
            return inherited
        newer = {} if is_older_than(0, 30) else self.since_0_30
        for module, names in (*self.needs.items(), *newer.items()):
            for name in names.split():
                if name not in _names_in(module):
                    return f"this ComfyUI has changed: it has no {name} in {module}"
        try:
            return None if self.behaves() else "this ComfyUI has changed: it does not behave as the pack expects"
        except Exception as error:  # whatever the changed code raises
            return f"this ComfyUI has changed: a trial of it failed ({error!r})"


def inside(module: str) -> Any:
    """A module of the host. It is imported at its first use, so that the pack loads without it."""
    return importlib.import_module(module)


@cache
def _names_in(module: str) -> frozenset[str]:
    """Every name and text in a module's compiled code, which leaves its comments out."""
    try:
        spec: Any = importlib.util.find_spec(module)
        return frozenset(_mentioned(spec.loader.get_code(module)))
    except (ImportError, AttributeError, OSError, ValueError):
        return frozenset()


def _mentioned(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _mentioned(part)
    elif isinstance(constant, CodeType):
        yield from _mentioned((constant.co_names, constant.co_varnames, constant.co_cellvars, constant.co_consts))
