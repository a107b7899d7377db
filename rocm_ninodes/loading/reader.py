"""Reading tensors from a file straight to where they will live, with ordinary reads."""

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

from ..device.huge_pages import ask_for_huge_pages
from .header import TensorEntry
from .identity import bad_file

PIECE_BYTES = 16 << 20
IN_FLIGHT = 3
_MAPPED_FROM = 1 << 18
_ANY_SIZE = ctypes.c_ubyte * (1 << 30)
"""One type for every piece, because making a type for each size is slow."""


class Reader:
    """Reads an unbuffered file in pieces, several at a time. `on_read` gets each piece's size, and may raise.

    With `evict`, pages leave the system's file cache once they are read, so that they do not crowd out the model.
    With `mapped`, a tensor that stays on the CPU is copied from a mapping, which saves a pass over a cached file.
    That is for small files: mapping a large one has crashed Windows, and copies from one to a GPU are very slow.
    """

    def __init__(
        self, name: str, file: BinaryIO, on_read: Callable[[int], None], *, evict: bool = False, mapped: bool = False
    ) -> None:
        self.name = name
        self.failure: BaseException | None = None
        """The first error. `load_state_dict` swallows errors, Cancel among them, so it is kept and raised again."""
        self.kept: list[tuple[int, Callable[[], object]]] = []
        """The size of each tensor that had to be read whole, and a weak reference to its memory."""
        self._file, self._on_read, self._evict = file, on_read, evict
        self._pool = ThreadPoolExecutor(IN_FLIGHT, "rocm-ninodes-reader")
        self._position_lock = threading.Lock()
        self._buffers: list[Tensor] = []
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if mapped else None
        self._advise(0, 0, "POSIX_FADV_SEQUENTIAL")  # the system then reads further ahead of us

    def read(self, entry: TensorEntry, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor, on the CPU and in its stored dtype unless others are given."""
        return self.read_into(entry, torch.empty(entry.shape, dtype=dtype or entry.dtype, device=device or "cpu"))

    def read_into(self, entry: TensorEntry, out: Tensor) -> Tensor:
        """Fill a contiguous tensor of the entry's size. Another dtype or device goes through a few small buffers."""
        if self.failure is not None:
            raise self.failure
        try:
            ask_for_huge_pages(out)
            if self._can_map(entry, out):
                self._from_mapping(entry, out)
            elif entry.size > PIECE_BYTES:
                self._in_parallel(entry, out)
            elif entry.size:
                self._at_once(entry, out)
        except BaseException as error:
            self.failure = error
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
        if self._map is not None:
            self._map.close()

    def _can_map(self, entry: TensorEntry, out: Tensor) -> bool:
        """Touching a mapping beyond the end of a file that has shrunk would end the process."""
        if self._map is None or entry.size < _MAPPED_FROM or not out.is_cpu or entry.offset % entry.dtype.itemsize:
            return False
        return entry.offset + entry.size <= min(len(self._map), os.fstat(self._file.fileno()).st_size)

    def _from_mapping(self, entry: TensorEntry, out: Tensor) -> None:
        assert self._map is not None
        # The source gets no name, because a traceback would then keep it beyond the mapping.
        out.detach().view(-1).copy_(
            torch.frombuffer(self._map, dtype=entry.dtype, count=out.numel(), offset=entry.offset)
        )
        if hasattr(mmap, "MADV_DONTNEED"):  # so that the file's pages do not count as ours
            skipped = entry.offset % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, entry.offset - skipped, entry.size + skipped)
        self._on_read(entry.size)

    def _at_once(self, entry: TensorEntry, out: Tensor) -> None:
        """Handing one piece to a thread would take longer than reading it from the file cache."""
        if out.is_cpu and out.dtype == entry.dtype:
            self._fill(out, entry.offset)
        else:
            piece = self._buffer(0)[: entry.size].view(entry.dtype).view(out.shape)
            self._fill(piece, entry.offset)
            out.detach().copy_(piece)
        self._on_read(entry.size)

    def _in_parallel(self, entry: TensorEntry, out: Tensor) -> None:
        pending: deque[tuple[Future[None], Tensor, Tensor]] = deque()
        direct = out.is_cpu and out.dtype == entry.dtype
        try:
            for index, target in enumerate(out.detach().view(-1).split(PIECE_BYTES // entry.dtype.itemsize)):
                if len(pending) == IN_FLIGHT:
                    self._deliver(pending)
                piece = target if direct else self._buffer(index % IN_FLIGHT).view(entry.dtype)[: len(target)]
                pending.append(
                    (self._pool.submit(self._fill, piece, entry.offset + index * PIECE_BYTES), piece, target)
                )
            while pending:
                self._deliver(pending)
        finally:
            wait_for([future for future, _, _ in pending])  # they write into memory that is about to be freed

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
        view = memoryview(_ANY_SIZE.from_address(piece.data_ptr())).cast("B")[: piece.nbytes]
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
