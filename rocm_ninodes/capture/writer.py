"""Writing captures. Whatever goes wrong here is a warning, never the user's failure."""

import itertools
import os
import pickle
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .. import __version__
from ..log import logger, size_text
from ..policy import parse_gigabytes
from ..text import write_atomically
from .reader import FORMAT, MAGIC
from .values import to_plain
from .weights import file_name, narrowed

DEFAULT_FOLDER = Path(__file__).parents[2] / "data" / "captured" / "local"
DEFAULT_CAP_GB = "10"
_CAP = "ROCM_NINODES_CAPTURE_GB"
_serials = itertools.count(1)


def is_capturing() -> bool:
    """Whether ROCM_NINODES_DEBUG asks for captures."""
    return os.environ.get("ROCM_NINODES_DEBUG", "").strip().lower() in ("1", "true", "yes", "on")


def capture_dir() -> Path:
    """ROCM_NINODES_CAPTURE_DIR, or a git-ignored folder in the pack."""
    return Path(os.environ.get("ROCM_NINODES_CAPTURE_DIR", "").strip() or DEFAULT_FOLDER).expanduser()


def write_capture(
    collect: Callable[[], tuple[dict[str, Any], Mapping[str, Tensor] | None]],
    describe: Callable[[object], Mapping[str, object]],
) -> Path | None:
    """Store the fields and the VAE weights that `collect` returns. Returns the capture's path, or None if it failed."""
    try:
        folder = capture_dir()
        _check_room(folder, 0)
        fields, weights = collect()
        files = {}
        if weights is not None:
            weights = narrowed(weights)
            fields["weights"] = file_name(weights)
            if not (folder / fields["weights"]).is_file():
                files[fields["weights"]] = safetensors.torch.save(dict(weights))
        versions = {"pack": __version__, "torch": torch.__version__, "python": platform.python_version()}
        versions.update(system=platform.system(), hip=torch.version.hip or "", **fields.pop("versions", {}))
        document = to_plain({"magic": MAGIC, "format": FORMAT, **fields, "versions": versions}, describe)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(_serials):04d}-{fields['node']}.pkl"
        files[name] = pickle.dumps(document, protocol=4)

        _check_room(folder, sum(map(len, files.values())))
        for each, data in files.items():  # the weights first, so that a capture never lacks them
            write_atomically(folder / each, data)
    except Exception as error:  # foreign objects can raise anything. No ComfyUI call in here checks for Cancel
        logger.warning("ROCm Ninodes wrote no capture of this run: %s", error)
        return None
    return folder / name


def _check_room(folder: Path, wanted: int) -> None:
    cap = parse_gigabytes(_CAP, os.environ.get(_CAP, "").strip() or DEFAULT_CAP_GB)
    files = [*folder.glob("*.pkl"), *folder.glob("vae-*.safetensors")]
    if sum(file.stat().st_size for file in files) + wanted > cap:
        raise OSError(f"{folder} would pass its cap of {size_text(cap)}. Move some captures away, or raise {_CAP}.")
