"""The one way to try again after a failure. The further attempts are a list."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..errors import BudgetError, KernelError, NonFiniteError

_Settings = TypeVar("_Settings")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Retry(Generic[_Settings]):
    """One further attempt."""

    after: Callable[[Exception], bool]
    """Whether it answers an error."""
    change: Callable[[_Settings, str], _Settings] = lambda settings, message: settings
    """Given the failed attempt's settings and its error's message, it prepares the next and returns its settings."""
    repeats: bool = False
    """Whether it answers more than one error."""


def with_retries(
    work: Callable[[_Settings], _Result], settings: _Settings, retries: Iterable[Retry[_Settings]]
) -> _Result:
    """Call `work` until it succeeds. An error takes the first retry left that answers it, and otherwise passes."""
    left = list(retries)
    while True:
        try:
            return work(settings)
        except Exception as error:
            retry = next((retry for retry in left if retry.after(error)), None)
            if retry is None:
                raise
            message = str(error)
        if not retry.repeats:
            left.remove(retry)
        settings = retry.change(settings, message)  # outside the handler, so that the failed attempt's tensors are gone


def is_non_finite(error: Exception) -> bool:
    """Whether a result held NaN or infinity."""
    return isinstance(error, NonFiniteError)


def is_over_budget(error: Exception) -> bool:
    """Whether work has reached its memory budget."""
    return isinstance(error, BudgetError)


def is_kernel_failure(error: Exception) -> bool:
    """Whether a kernel has failed to launch. It has then turned itself off, and said so."""
    return isinstance(error, KernelError)
