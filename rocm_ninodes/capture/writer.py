"""Writing captures. Whatever goes wrong here is a warning, never the user's failure."""

import itertools
import os
import pickle
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import __version__
from ..log import logger, size_text
from ..policy import parse_gigabytes
from ..records.partial import clear_abandoned
from ..store import folder_from
from ..text import printable, write_atomically
from .reader import FORMAT, MAGIC
from .values import to_plain
from .weights import WeightsFile

DEFAULT_FOLDER = Path(__file__).parents[2] / "data" / "captured" / "local"
DEFAULT_CAP_GB = "10"
_CAP = "ROCM_NINODES_CAPTURE_GB"
_serials = itertools.count(1)


def is_capturing() -> bool:
    """Whether ROCM_NINODES_DEBUG asks for captures."""
    return os.environ.get("ROCM_NINODES_DEBUG", "").strip().lower() in ("1", "true", "yes", "on")


def capture_dir() -> Path:
    """ROCM_NINODES_CAPTURE_DIR, or a git-ignored folder in the pack."""
    chosen = os.environ.get("ROCM_NINODES_CAPTURE_DIR", "").strip()
    return folder_from("ROCM_NINODES_CAPTURE_DIR", chosen) if chosen else DEFAULT_FOLDER


def write_capture(
    collect: Callable[[], tuple[dict[str, Any], Mapping[str, Tensor] | None]],
    describe: Callable[[object], Mapping[str, object]],
) -> Path | None:
    """Store the fields and the VAE weights that `collect` returns. Returns the capture's path, or None if it failed."""
    try:
        folder = capture_dir()
        clear_abandoned(folder)
        _check_room(folder, 0)
        fields, weights = collect()
        stored = None if weights is None else WeightsFile(weights)
        if stored is not None:
            fields["weights"] = stored.name
            if stored.is_in(folder):
                stored = None
        versions = {"pack": __version__, "torch": torch.__version__, "python": platform.python_version()}
        versions.update(system=platform.system(), hip=torch.version.hip or "", **fields.pop("versions", {}))
        document = to_plain({"magic": MAGIC, "format": FORMAT, **fields, "versions": versions}, describe)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(_serials):04d}-{fields['node']}.pkl"
        data = pickle.dumps(document, protocol=4)

        _check_room(folder, len(data) + (stored.size if stored else 0), stored.name if stored else None)
        if stored is not None:  # the weights first, so that a capture never lacks them
            stored.write(folder)
        write_atomically(folder / name, data)
    except Exception as error:  # foreign objects can raise anything. No ComfyUI call in here checks for Cancel
        logger.warning("ROCm Ninodes wrote no capture of this run: %s", printable(str(error)))
        return None
    return folder / name


def _check_room(folder: Path, wanted: int, replaced: str | None = None) -> None:
    cap = parse_gigabytes(_CAP, os.environ.get(_CAP, "").strip() or DEFAULT_CAP_GB)
    files = [*folder.glob("*.pkl"), *folder.glob("vae-*.safetensors")]
    if sum(file.stat().st_size for file in files if file.name != replaced) + wanted > cap:
        raise OSError(f"{folder} would pass its cap of {size_text(cap)}. Move some captures away, or raise {_CAP}.")
