"""Going on as stock would, where another pack or a later ComfyUI has changed things, or our own code has failed."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import nodes as stock

from ...rocm_ninodes.errors import RAW_ERRORS, NinodesError
from ...rocm_ninodes.log import logger
from ...rocm_ninodes.records.outcome import Aside
from ..host.bypassed import call_stock, change_to
from ..host.foreign import is_ours
from .running import Run

_Result = TypeVar("_Result")


def is_own_failure(error: Exception) -> bool:
    """Whether our own code has missed a name or a parameter, as it would in a host that has changed."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_a_miss = isinstance(error, AttributeError | ImportError | NameError | TypeError)
    return is_a_miss and is_ours(frame.f_globals.get("__name__", ""))


@contextmanager
def optional(run: Run, absence: str) -> Iterator[None]:
    """A block that prepares or concludes a speed-up, and runs no model. If it fails, the run goes on without that."""
    try:
        yield
    except (*RAW_ERRORS, ImportError) as error:
        if isinstance(error, NinodesError):
            raise
        run.outcome.aside.append(Aside(absence, _reported(error), lost=True))


def or_stock(run: Run, ours: Callable[[], _Result], stocks: Callable[[], _Result]) -> _Result:
    """Our work's result or, if our own code fails, that of stock's."""
    try:
        return ours()
    except Exception as error:
        if not is_own_failure(error):
            raise
        run.leave_to_stock("stock's code ran", _reported(error))
    return stocks()


def unless_changed(name: str, work: Callable[..., Any], pick: Callable[[Any], Any] = tuple) -> Callable[..., Any]:
    """A twin's `work`, or else `pick` of the outputs of stock's node, which gets the inputs that it declares."""

    def stocks(inputs: dict[str, Any]) -> Any:
        declared = stock.NODE_CLASS_MAPPINGS[name].INPUT_TYPES()
        names = {*declared["required"], *declared.get("optional", ())}
        return pick(call_stock(name, **{key: value for key, value in inputs.items() if key in names}))

    def guarded(run: Run, **inputs: Any) -> Any:
        if change := change_to(name):
            run.leave_to_stock("stock's node ran", change)
            return stocks(inputs)
        return or_stock(run, partial(work, run, **inputs), partial(stocks, inputs))

    return guarded


def _reported(error: Exception) -> str:
    logger.warning("ROCm Ninodes goes on without a part that has failed. Please report this.", exc_info=error)
    return f"the pack's own code failed ({type(error).__name__}: {error})"
