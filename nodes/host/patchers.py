"""Tuning an object that we are given without losing anything that another pack has put on it.

A clone has only what ComfyUI knows of, and its parent keeps the weights alive. So a run uses the object itself, with
some attributes replaced for as long as it takes.
"""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Attributes = Mapping[str, Any]


@contextmanager
def holding(target: object, attributes: Attributes) -> Iterator[None]:
    """Give an object these attributes for the length of a block."""
    state = vars(target)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            state.pop(name, None)
        state.update(before)


def stand_in(original: object, kind: type) -> Any:
    """An instance of `kind` that shares the original's attributes: what is set on either is set on both."""
    other: Any = object.__new__(kind)
    other.__dict__ = vars(original)
    return other


def own_methods(patcher: Any, clone: Any) -> list[str]:
    """The names of the functions that have been put on a patcher itself, and that its clone lacks."""
    return sorted(name for name, value in vars(patcher).items() if callable(value) and name not in vars(clone))


def casting(patcher: Any, dtype: torch.dtype) -> Attributes:
    """What makes a patcher's layers cast their weights as they run, so that the stored weights stay as they are.

    The id follows from the present one, because ComfyUI reloads the weights whenever that id changes.
    """
    return {"force_cast_weights": True, "patches_uuid": uuid.uuid5(patcher.patches_uuid, str(dtype))}


def compute_dtype(patcher: Any) -> torch.dtype:
    """The dtype that this patcher's denoiser computes in, whichever clone of it is loaded now."""
    dtype: torch.dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()
    return dtype


def computing_in(patcher: Any, dtype: torch.dtype) -> Attributes:
    """What makes a patcher's denoiser compute in a dtype."""
    if dtype == compute_dtype(patcher):
        return {}
    return {**casting(patcher, dtype), "object_patches": {**patcher.object_patches, "manual_cast_dtype": dtype}}
