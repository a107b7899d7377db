"""Giving a MODEL our wrappers: for one node's run, or for the nodes that come after."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..host.checks import Service
from ..host.patchers import Attributes, holding, own_methods
from ..run.running import Run
from .forecasting import set_forecasting
from .wrappers import tuning


@contextmanager
def tuned_for_a_run(models: Iterable[Any], precision: str | None) -> Iterator[None]:
    """The very patchers sample, and are as before afterwards. Without a precision they get only the set forecast."""
    with ExitStack() as undo:
        for model in models:
            if precision is not None:
                undo.enter_context(holding(model, tuning(model, precision)))
            undo.enter_context(holding(model, set_forecasting(model)))
        yield


def changed_clone(run: Run, model: Any, change: Callable[[Any], Attributes], service: Service) -> Any:
    """A clone with a change and with all that the original has, or else the original as it is."""
    if service.lack:
        return _unchanged(run, model, service.lack, "Update ROCm Ninodes.")
    clone = model.clone()
    attributes = change(clone)
    if methods := own_methods(model, clone):
        reason = f"another pack has put its own {methods[0]} on the model, which a copy would lose"
        return _unchanged(run, model, reason, "Put this node before that pack's.")
    clone.__dict__ = {**vars(model), **vars(clone), **attributes}
    return clone


def _unchanged(run: Run, model: Any, reason: str, remedy: str) -> Any:
    run.leave_to_stock("model passed on unchanged", reason)
    run.warn(f"it does nothing, because {reason}. {remedy}")
    return model
