"""What Triton needs on this machine before it can launch a kernel."""

import importlib
import os
import shutil
import sys
import sysconfig
import warnings
from functools import cache
from pathlib import Path

import torch

from ..errors import NinodesError
from .cache import compiler_version

LOWEST_TRITON = (3, 4)


def missing_tool() -> str | None:
    """What is wrong and what to install, or None. Triton builds a small C program to talk to the driver."""
    try:
        version = compiler_version()
    except NinodesError as error:
        return f"{error}: {_how_to_install()}"
    if tuple(map(int, version.split(".")[:2])) < LOWEST_TRITON:
        return f"Triton is {version}, and they need {'.'.join(map(str, LOWEST_TRITON))} or later: {_how_to_install()}"
    windows = sys.platform == "win32"
    if windows and torch.version.hip and not _has_msvc():  # its own small compiler serves only NVIDIA's driver
        return (
            "Triton finds no MSVC, which it needs with ROCm: install Visual Studio Build Tools with the workload "
            '"Desktop development with C++", which has MSVC and the Windows SDK'
        )
    if not windows and not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler: install gcc or clang"
    if (Path(sysconfig.get_path("include")) / "Python.h").is_file():
        return None
    if windows:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"Triton finds no Python.h: copy the include and libs folders of Python {python} into ComfyUI's Python"
    return "Triton finds no Python.h: install Python's development files (python3-dev or python3-devel)"


def _how_to_install() -> str:
    if sys.platform == "win32":
        return (
            "run `python -m pip install triton-windows` with ComfyUI's Python, and install Visual Studio Build Tools "
            'with the workload "Desktop development with C++"'
        )
    return (
        "install the Triton that belongs to your torch, from the index that torch came from. "
        "For ROCm its package is triton, triton-rocm or pytorch-triton-rocm"
    )


@cache
def _has_msvc() -> bool:
    """By Triton's own search."""
    try:
        search = importlib.import_module("triton.windows_utils").find_msvc_winsdk
    except (ImportError, AttributeError):
        return shutil.which("cl") is not None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return all(search())
