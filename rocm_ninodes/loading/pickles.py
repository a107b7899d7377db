"""Why a file in PyTorch's own format, such as a .ckpt, could not be read."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress

import torch

from ..errors import NinodesError
from .completeness import listing
from .identity import bad_file

_CONVERT = "Use a safetensors version of the model."


def unreadable(name: str, path: str) -> NinodesError:
    """The error for a file on which `torch.load` has failed. Nothing in the file is run."""
    with suppress(Exception):  # a damaged file can make these readers raise anything, and none looks for Cancel
        with zipfile.ZipFile(path) as archive:
            parts = {member.rpartition("/")[2] for member in archive.namelist()}
        if "data.pkl" not in parts:
            return bad_file(name, "is a zip archive, not a model", "Unpack it first.")
        if "constants.pkl" in parts:
            return bad_file(name, "is a TorchScript program, which ComfyUI's loaders do not run", _CONVERT)
        if objects := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            problem = f"holds Python objects besides its weights ({listing(sorted(objects))})"
            return bad_file(name, f"{problem}, which ComfyUI refuses because they could run code", _CONVERT)
    problem = "is damaged or cut short, or is no PyTorch file of weights alone: its contents cannot be unpacked"
    return bad_file(name, problem, "Download it again, or use a safetensors version of the model.")


def check_named(name: str, contents: object) -> None:
    """Raise unless what a file holds is by name, as weights are."""
    if not isinstance(contents, Mapping) or not all(isinstance(key, str) for key in contents):
        raise bad_file(name, "is a PyTorch file, but holds no named weights", "Check that it is the right file.")
