"""The decisions of a run: calls of pure functions that a replay can make again on any machine."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ..errors import NinodesError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_journals: ContextVar[tuple[list[dict[str, Any]], ...]] = ContextVar("rocm_ninodes_journals", default=())
"""The innermost is the last."""


@contextmanager
def journal() -> Iterator[list[dict[str, Any]]]:
    """Collect the decisions of a block, each as its name, its arguments, and its result or its error."""
    entries: list[dict[str, Any]] = []
    token = _journals.set((*_journals.get(), entries))
    try:
        yield entries
    finally:
        _journals.reset(token)


def decision(
    name: str, gist: Callable[[Any], object] = lambda result: result, *, outward: bool = False
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Mark a function as a decision. `gist` picks what must stay the same about its result.

    The name and the function's parameter names are part of the capture format. An `outward` decision also enters
    the journals around the innermost one.
    """

    def mark(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def recorded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            if not (journals := _journals.get()[0 if outward else -1 :]):
                return function(*args, **kwargs)
            entry: dict[str, Any] = {
                "name": name,
                "arguments": inspect.signature(function).bind(*args, **kwargs).arguments,
            }
            try:
                result = function(*args, **kwargs)
            except NinodesError as error:
                entry["error"] = type(error).__name__
                raise
            else:
                entry["result"] = gist(result)
            finally:
                for entries in journals if len(entry) > 2 else ():
                    entries.append(entry)
            return result

        return recorded

    return mark
