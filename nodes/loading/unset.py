"""The weights that ComfyUI's own loading has left unset, whatever naming the file has. None of them is ever used."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ...rocm_ninodes.loading.completeness import listing
from ...rocm_ninodes.loading.formats import shard_of
from ...rocm_ninodes.loading.identity import bad_file
from ..host.torch_insides import before_loading, hooks_of

Unset = dict[nn.Module, set[str] | None]
"""By part: the keys that no load has had for it, or None if nothing was loaded into it."""


@contextmanager
def unset_weights(part: str, *, parent: bool = False) -> Iterator[Unset]:
    """Watch every module that this thread makes an attribute named `part` within the block, or else its `parent`."""
    found: Unset = {}
    prefixes: dict[nn.Module, str] = {}
    thread = threading.current_thread()

    def loading(module: nn.Module, tensors: object, prefix: str, *others: object) -> None:
        prefixes[module] = prefix

    def loaded(module: nn.Module, result: Any) -> None:
        prefix = prefixes.get(module, "")
        missing = {key.removeprefix(prefix) for key in result.missing_keys if key.startswith(prefix)}
        found[module] = missing if (before := found[module]) is None else missing & before

    def registered(owner: nn.Module, name: str, module: nn.Module | None) -> None:
        if name.endswith(part) and module is not None and threading.current_thread() is thread:
            watched = owner if parent else module
            found[watched] = None
            undo.enter_context(before_loading(watched, loading))
            undo.enter_context(watched.register_load_state_dict_post_hook(loaded))

    with ExitStack() as undo:
        undo.enter_context(register_module_module_registration_hook(registered))
        yield found


def trained(keys: Iterable[str] | None) -> set[str]:
    """Those of a layer's own weights. Many of the other tensors have a sound default."""
    return {key for key in keys or () if key.endswith(("weight", "bias", "gamma"))}


def mostly_unset(module: nn.Module, missing: set[str] | None) -> bool:
    """Whether a part is noise."""
    return missing is None or len(trained(missing)) > sum(1 for _ in module.parameters()) / 2


def refuse_to_run(module: nn.Module, file: str, missing: Collection[str]) -> None:
    """Make a module that a loader has just built raise if it is ever run. ComfyUI would use uninitialised memory."""
    module.register_forward_pre_hook(partial(_refuse, file, listing(sorted(missing))))


def guard_layers(root: nn.Module, file: str, missing: Iterable[str]) -> None:
    """`refuse_to_run` for each layer that lacks a weight. Models declare layers that they never run, and those may."""
    layers, lacking = dict(root.named_modules()), defaultdict(list)
    for key in missing:
        lacking[key.rpartition(".")[0]].append(key)
    for name in lacking.keys() & layers.keys():
        refuse_to_run(layers[name], file, lacking[name])


def is_guarded(model: nn.Module) -> bool:
    """Whether any of its layers refuses to run."""
    hooks = (hook for layer in model.modules() for hook in hooks_of(layer))
    return any(getattr(hook, "func", None) is _refuse for hook in hooks)


def _refuse(file: str, weights: str, *arguments: object) -> None:
    advice = "The result would be noise. Download it again, or load that part from a file of its own."
    if shard := shard_of(file):
        raise bad_file(file, f"is {shard.what}", shard.advice)
    raise bad_file(file, f"lacks the weights {weights}", advice)
