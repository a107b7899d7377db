"""What Triton needs on this machine before it can launch a kernel."""

import os
import shutil
import sysconfig
from pathlib import Path

from ..errors import NinodesError
from .cache import compiler_version

LOWEST_TRITON = (3, 4)


def missing_tool() -> str | None:
    """What is wrong and what to install, or None. Triton builds a small C program to talk to the driver."""
    try:
        version = compiler_version()
    except NinodesError as error:
        return str(error)
    if tuple(map(int, version.split(".")[:2])) < LOWEST_TRITON:
        return f"Triton is {version}, and they need {'.'.join(map(str, LOWEST_TRITON))} or later: update Triton"
    # Triton for Windows brings its own compiler.
    if os.name != "nt" and not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler: install gcc or clang"
    if not (Path(sysconfig.get_path("include")) / "Python.h").is_file():
        return (
            "Triton finds no Python.h: install Python's development files (python3-dev or python3-devel), or for a "
            "portable Python on Windows copy the include and libs folders of the same Python version into it"
        )
    return None
