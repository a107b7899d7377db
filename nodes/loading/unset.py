"""Which weights ComfyUI's own loading has left unset, whatever naming the file has."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

Unset = dict[nn.Module, set[str] | None]
"""By part: the keys that no load has had for it, or None if nothing was loaded into it."""


@contextmanager
def unset_weights(part: str) -> Iterator[Unset]:
    """Watch every module that this thread makes an attribute named `part` within the block."""
    found: Unset = {}
    thread = threading.current_thread()

    def loaded(module: nn.Module, result: Any) -> None:
        missing = {key for key in result.missing_keys if key.endswith(("weight", "bias", "gamma"))}
        found[module] = missing if (before := found[module]) is None else missing & before

    def registered(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if name == part and module is not None and threading.current_thread() is thread:
            found[module] = None
            undo.enter_context(module.register_load_state_dict_post_hook(loaded))

    with ExitStack() as undo:
        undo.enter_context(register_module_module_registration_hook(registered))
        yield found


def mostly_unset(module: nn.Module, missing: set[str] | None) -> bool:
    """Whether a part is noise."""
    return missing is None or len(missing) > sum(1 for _ in module.parameters()) / 2
