"""Giving a MODEL our wrappers: for one node's run, or for the nodes that come after."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...rocm_ninodes.records.outcome import STOCK
from ..given import Attributes, holding, own_methods
from ..run import Run
from .forecasting import set_forecasting
from .tuning import tuning


@contextmanager
def tuned_for_a_run(models: Iterable[Any], precision: str | None) -> Iterator[None]:
    """The very patchers sample, and are as before afterwards. Without a precision they get only the set forecast."""
    with ExitStack() as undo:
        for model in models:
            if precision is not None:
                undo.enter_context(holding(model, tuning(model, precision)))
            undo.enter_context(holding(model, set_forecasting(model)))
        yield


def changed_clone(run: Run, model: Any, change: Callable[[Any], Attributes]) -> Any:
    """A clone with a change and with all that the original has, or else the original as it is."""
    clone = model.clone()
    attributes = change(clone)
    if methods := own_methods(model, clone):
        run.outcome.route = STOCK
        run.outcome.work = "model passed on unchanged"
        run.outcome.reason = f"another pack has put its own {methods[0]} on the model, which a copy would lose"
        run.warn(f"it does nothing, because {run.outcome.reason}. Put this node before that pack's.")
        return model
    clone.__dict__ = {**vars(model), **vars(clone), **attributes}
    return clone
