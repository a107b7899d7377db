"""Reading tensors from a file straight to where they will live, with ordinary reads and no mapping."""

import ctypes
import mmap
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from typing import BinaryIO

import torch
from torch import Tensor

from .header import Entry
from .identity import bad_file

PIECE_BYTES = 16 << 20
IN_FLIGHT = 3
_HUGE_PAGES_FROM = 4 << 20


def _ask_for_huge_pages(out: Tensor) -> None:
    """On Linux, touching fresh memory 4 KB at a time takes longer than reading the file."""
    if hasattr(mmap, "MADV_HUGEPAGE") and out.device.type == "cpu" and out.nbytes >= _HUGE_PAGES_FROM:
        skipped = -out.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(out.nbytes - skipped)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


class Reader:
    """Reads an unbuffered file in pieces, several at a time. `on_read` gets each piece's size, and may raise.

    With `evict`, pages leave the system's file cache once they are read, so that they do not crowd out the model.
    """

    def __init__(self, name: str, file: BinaryIO, on_read: Callable[[int], None], *, evict: bool = False) -> None:
        self.name = name
        self.failure: BaseException | None = None
        """The first error. `load_state_dict` swallows errors, Cancel among them, so it is kept and raised again."""
        self.kept: list[tuple[int, Callable[[], object]]] = []
        """The size of each tensor that had to be read whole, and a weak reference to its memory."""
        self._file, self._on_read, self._evict = file, on_read, evict
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "rocm-ninodes-reader")
        self._position_lock = threading.Lock()
        self._buffers: list[Tensor] = []
        self._advise(0, 0, "POSIX_FADV_SEQUENTIAL")  # the system then reads further ahead of us

    def read(self, entry: Entry, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor, on the CPU and in its stored dtype unless others are given."""
        return self.read_into(entry, torch.empty(entry.shape, dtype=dtype or entry.dtype, device=device or "cpu"))

    def read_into(self, entry: Entry, out: Tensor) -> Tensor:
        """Fill a contiguous tensor of the entry's size. Another dtype or device goes through a few small buffers."""
        if self.failure is not None:
            raise self.failure
        pending: deque[tuple[Future[None], Tensor, Tensor]] = deque()
        try:
            _ask_for_huge_pages(out)
            direct = out.device.type == "cpu" and out.dtype == entry.dtype
            pieces = out.detach().view(-1).split(PIECE_BYTES // entry.dtype.itemsize) if entry.size else ()
            for index, target in enumerate(pieces):
                if len(pending) == IN_FLIGHT:
                    self._deliver(pending)
                piece = target if direct else self._buffer(index % IN_FLIGHT).view(entry.dtype)[: len(target)]
                pending.append(
                    (self._pool.submit(self._fill, piece, entry.offset + index * PIECE_BYTES), piece, target)
                )
            while pending:
                self._deliver(pending)
        except BaseException as error:
            self.failure = error
            wait_for([future for future, _, _ in pending])  # they write into memory that is about to be freed
            raise
        if self._evict and entry.size:
            self._advise(entry.offset, entry.size, "POSIX_FADV_DONTNEED")
        return out

    @property
    def copied_bytes(self) -> int:
        """What was read whole and is gone again, because the model took a copy of it."""
        return sum(size for size, memory in self.kept if memory() is None)

    def close(self) -> None:
        """End the threads and drop the buffers. The file stays its owner's."""
        self._pool.shutdown()
        self._buffers.clear()

    def _deliver(self, pending: deque[tuple[Future[None], Tensor, Tensor]]) -> None:
        future, piece, target = pending[0]
        future.result()
        pending.popleft()
        if piece is not target:
            target.copy_(piece)
        self._on_read(piece.nbytes)

    def _buffer(self, index: int) -> Tensor:
        if index == len(self._buffers):
            self._buffers.append(torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu"))
        return self._buffers[index]

    def _fill(self, piece: Tensor, offset: int) -> None:
        view = memoryview((ctypes.c_ubyte * piece.nbytes).from_address(piece.data_ptr())).cast("B")
        while view:
            try:
                count = self._read_at(view, offset)
            except OSError as error:
                raise bad_file(self.name, f"could not be read ({error.strerror})", "Check its drive.") from error
            if not count:
                advice = "Wait until whatever is writing it has finished, then try again."
                raise bad_file(self.name, "became shorter while it was being read", advice)
            view, offset = view[count:], offset + count

    def _read_at(self, view: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [view], offset)
        with self._position_lock:
            self._file.seek(offset)
            return int(self._file.readinto(view))  # type: ignore[attr-defined]

    def _advise(self, offset: int, size: int, advice: str) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), offset, size, getattr(os, advice))
