"""Keeping Windows' display on. One owner reports that gfx1151 drops to 600 MHz when it turns off."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from ..hardware import Hardware

_CONTINUOUS, _SYSTEM_REQUIRED, _DISPLAY_REQUIRED = 0x80000000, 0x1, 0x2


@contextmanager
def staying_awake(hardware: Hardware) -> Iterator[None]:
    """On a gfx1151 under Windows. The request belongs to the thread, and also ends with it or with the process."""
    windows = getattr(ctypes, "windll", None)
    if windows is None or hardware.arch != "gfx1151":
        yield
        return
    windows.kernel32.SetThreadExecutionState(ctypes.c_uint32(_CONTINUOUS | _SYSTEM_REQUIRED | _DISPLAY_REQUIRED))
    try:
        yield
    finally:
        windows.kernel32.SetThreadExecutionState(ctypes.c_uint32(_CONTINUOUS))
