"""Noticing that a failed attempt has left its mark in another node's patch, so that a second one would not be clean."""

import inspect
import sys
from collections import deque
from collections.abc import Hashable
from functools import partial
from itertools import islice
from types import CellType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_DEPTH, _MOST_ITEMS, _SAMPLES = 8, 256, 32
_MODULE_PARTS = frozenset(vars(torch.nn.Module()))
_OURS = __name__.removesuffix("nodes.sampling.state")
_WITHOUT_STATE = frozenset({"comfy", "torch", "numpy", "tqdm", *sys.stdlib_module_names})
"""ComfyUI's core sets up what it keeps at the start of each attempt. Its extra nodes are not part of that."""


def patch_state(guider: Any) -> Hashable:
    """What the patches of a run keep between steps: in closures, objects, classes, globals and on the denoiser."""
    patcher, seen = guider.model_patcher, set[int]()
    denoiser = getattr(patcher.model, "diffusion_model", None)
    places = (guider.model_options, patcher.object_patches, getattr(denoiser, "__dict__", {}).get("forward"))
    patches = tuple(_walk(each, 0, seen) for each in places)
    if not seen:
        return None
    counters = (getattr(each, "__dict__", {}).items() for each in (denoiser, type(denoiser)))
    kept = {name: value for items in counters for name, value in items if type(value) in (int, float)}
    return patches, frozenset(kept.items())


def _walk(value: Any, depth: int, seen: set[int]) -> Hashable:
    """`seen` collects the foreign functions and objects."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor):
        return _sample_of(value)
    if depth == _DEPTH or id(value) in seen:
        return None
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        parts = [part for item in islice(items, _MOST_ITEMS) if (part := _walk(item, depth + 1, seen)) is not None]
        return (len(value) > _MOST_ITEMS and len(value), *parts) if parts else None
    return _walk(_kept_by(value, seen), depth + 1, seen)


def _sample_of(tensor: Tensor) -> Hashable:
    """Coarse enough to stay the same when ComfyUI moves a patch to its device and dtype."""
    if type(tensor) is not Tensor or tensor.is_meta or tensor.is_complex() or tensor.layout != torch.strided:
        return tensor.shape
    return tensor.shape, repr(tensor.flatten()[:: tensor.numel() // _SAMPLES | 1].half().bfloat16().tolist())


def _kept_by(value: Any, seen: set[int]) -> list[Any] | None:
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    module = (
        getattr(value if inspect.isfunction(value) or inspect.isclass(value) else type(value), "__module__", "") or ""
    )
    if not isinstance(value, SimpleNamespace) and (
        module.startswith(_OURS) or module.partition(".")[0] in _WITHOUT_STATE
    ):
        return None
    seen.add(id(value))
    if inspect.isfunction(value):
        cells = list(map(_contents, value.__closure__ or ()))
        names = (name for name in value.__code__.co_names if name in value.__globals__)
        return [cells, value.__defaults__, vars(value), [value.__globals__[name] for name in names]]
    own = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in _MODULE_PARTS}
    return [own] if inspect.isclass(value) else [own, type(value)]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None
