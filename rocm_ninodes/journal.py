"""The decisions of a run: calls of pure functions that a replay can make again on any machine."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from .errors import NinodesError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_entries: ContextVar[list[dict[str, Any]] | None] = ContextVar("rocm_ninodes_journal", default=None)


@contextmanager
def journal() -> Iterator[list[dict[str, Any]]]:
    """Collect the decisions of a block, each as its name, its arguments, and its result or its error."""
    entries: list[dict[str, Any]] = []
    token = _entries.set(entries)
    try:
        yield entries
    finally:
        _entries.reset(token)


def decision(
    name: str, gist: Callable[[Any], object] = lambda result: result
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Mark a function as a decision. `gist` picks what must stay the same about its result.

    The name and the function's parameter names are part of the capture format.
    """

    def mark(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def recorded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            if (entries := _entries.get()) is None:
                return function(*args, **kwargs)
            entry: dict[str, Any] = {
                "name": name,
                "arguments": inspect.signature(function).bind(*args, **kwargs).arguments,
            }
            try:
                result = function(*args, **kwargs)
            except NinodesError as error:
                entries.append({**entry, "error": type(error).__name__})
                raise
            entries.append({**entry, "result": gist(result)})
            return result

        return recorded

    return mark
