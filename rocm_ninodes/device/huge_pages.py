"""On Linux, touching fresh memory 4 KB at a time takes longer than filling it."""

import ctypes
import mmap
from functools import cache, partial

from torch import Tensor

_HUGE_PAGES_FROM = 4 << 20
_libc = cache(partial(ctypes.CDLL, None))


def ask_for_huge_pages(fresh: Tensor) -> None:
    """For a contiguous tensor that is about to be written whole."""
    if hasattr(mmap, "MADV_HUGEPAGE") and fresh.nbytes >= _HUGE_PAGES_FROM and fresh.device.type == "cpu":
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(fresh.nbytes - skipped)
        _libc().madvise(*span, mmap.MADV_HUGEPAGE)
