"""Where the conditioning or the guidance of a run changes, so that earlier steps say little about later ones."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

Edge = tuple[float, bool]
"""A sigma, and whether something ends there: it holds down to and at that sigma. Otherwise it starts at it."""


class State(NamedTuple):
    """What steers the model on one call."""

    scheduled: Hashable
    numbers: dict[str, float]
    """The guider's own, such as cfg, which a wrapper or a callback may set at any step."""


class Changes:
    """Made once the run's conditions are processed."""

    def __init__(self, guider: Any) -> None:
        self._guider = guider
        self._edges = sorted(set(_in_conditions(guider.conds)))

    def scheduled(self, sigma: float) -> Hashable:
        """Equal for two sigmas unless something starts or ends between them."""
        return tuple(sigma >= edge if ends else sigma <= edge for edge, ends in self._edges)

    def among(self, sigmas: Sequence[float]) -> set[int]:
        """The indexes at which something has started or ended since the sigma before."""
        states = list(map(self.scheduled, sigmas))
        return {index for index in range(1, len(states)) if states[index] != states[index - 1]}

    def now(self, sigma: float) -> State:
        """Equal for two calls unless there is a change between them."""
        return State(self.scheduled(sigma), _numbers_of(self._guider))

    @contextmanager
    def undone(self, before: State) -> Iterator[None]:
        """Within the block, the guider has the numbers that it had then."""
        present = _numbers_of(self._guider)
        vars(self._guider).update({name: before.numbers.get(name, value) for name, value in present.items()})
        try:
            yield
        finally:
            vars(self._guider).update(present)


def cfg_of(guider: Any) -> float:
    """The highest, where a guider has several."""
    return max((value for name, value in _numbers_of(guider).items() if "cfg" in name), default=1.0)


def _numbers_of(guider: Any) -> dict[str, float]:
    return {name: value for name, value in vars(guider).items() if isinstance(value, int | float)}


def _in_conditions(conds: Mapping[str, Any]) -> Iterator[Edge]:
    for cond in (cond for listed in conds.values() for cond in listed or ()):
        yield from _edges([(cond.get("timestep_start"), False), (cond.get("timestep_end"), True)])
        control, groups = cond.get("control"), [cond.get("hooks")]
        while control is not None:  # another pack's may have only some of ComfyUI's attributes
            yield from _edges(zip(getattr(control, "timestep_range", None) or (), (False, True), strict=False))
            groups.append(getattr(control, "extra_hooks", None))
            control = getattr(control, "previous_controlnet", None)
        for hook in (hook for group in groups for hook in getattr(group, "hooks", ())):
            frames = getattr(getattr(hook, "hook_keyframe", None), "keyframes", ())
            yield from _edges((getattr(frame, "start_t", None), False) for frame in frames)


def _edges(found: Iterable[tuple[object, bool]]) -> Iterator[Edge]:
    """Those whose sigma is one number."""
    for sigma, ends in found:
        if isinstance(sigma, int | float) or (isinstance(sigma, Tensor) and sigma.numel() == 1):
            yield float(sigma), ends
