"""Where the modules of earlier releases are now. An old import path gives the very module that took its place."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVES = {
    "bench.server": "server",
    "capture.journal": "journal",
    "vae.choice": "vae.conv.choice",
    "vae.convolution": "vae.conv.blocks",
    "vae.direct": "vae.conv.direct",
    "vae.fused": "vae.conv.fused",
    "vae.gathering": "vae.conv.gathering",
    "vae.kernel": "vae.conv.description",
    "vae.kl": "vae.families.kl",
    "vae.wan": "vae.families.wan",
    "vae.winograd": "vae.conv.winograd",
}
_PREFIX = f"{__package__}."


class _Finder:
    """Python asks it last, and it answers only for this package's old names."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVES
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(_PREFIX + MOVES[name.removeprefix(_PREFIX)])


def serve() -> None:
    """Let the old paths be imported."""
    sys.meta_path.append(_Finder())
