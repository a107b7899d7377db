"""Where the conditioning or the guidance of a run changes, so that earlier steps say little about later ones."""

import inspect
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

Edge = tuple[float, bool]
"""A sigma, and whether something ends there: it holds down to and at that sigma. Otherwise it starts at it."""
_SIGMA_NAME = re.compile(r"sigma_(start|end|hi|lo)|(start|end)_sigma")


class Changes:
    """Made once the run's conditions are processed."""

    def __init__(self, guider: Any) -> None:
        self._guider = guider
        self._edges = sorted({*_in_conditions(guider.conds), *_in_patches(guider.model_options)})

    def scheduled(self, sigma: float) -> Hashable:
        """Equal for two sigmas unless something starts or ends between them."""
        return tuple(sigma >= edge if ends else sigma <= edge for edge, ends in self._edges)

    def now(self, sigma: float) -> Hashable:
        """The same with the guider's own numbers, such as cfg, which a wrapper or a callback may set at any step."""
        numbers = sorted((name, value) for name, value in vars(self._guider).items() if isinstance(value, int | float))
        return self.scheduled(sigma), *numbers


def _in_conditions(conds: Mapping[str, Any]) -> Iterator[Edge]:
    for cond in (cond for listed in conds.values() for cond in listed or ()):
        yield from (
            (float(cond[key]), key.endswith("end")) for key in ("timestep_start", "timestep_end") if key in cond
        )
        control, groups = cond.get("control"), [cond.get("hooks")]
        while control is not None:
            yield from zip(map(float, control.timestep_range or ()), (False, True), strict=False)
            groups.append(getattr(control, "extra_hooks", None))
            control = control.previous_controlnet
        for hook in (hook for group in groups if group for hook in group.hooks):
            yield from ((float(frame.start_t), False) for frame in hook.hook_keyframe.keyframes)


def _in_patches(value: Any, depth: int = 0) -> Iterator[Edge]:
    """A patch that acts on a range of steps keeps its ends as `sigma_start` and `sigma_end`, or the like."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _in_patches(item, depth + 1) if depth < 8 else ()
    elif callable(value):
        owner = getattr(value, "__self__", value)
        kept = inspect.getclosurevars(value).nonlocals if inspect.isfunction(owner) else getattr(owner, "__dict__", {})
        for name, sigma in kept.items():
            if _SIGMA_NAME.fullmatch(name) and isinstance(sigma, int | float):
                yield float(sigma), name.endswith(("end", "lo")) or name.startswith("end")
