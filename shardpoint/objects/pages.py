"""What the C library does for large arrays: getting fresh memory quickly, giving it back, and comparing."""

import ctypes
import mmap
import sys
from pathlib import Path

from shardpoint.format.dtypes import Array

_HUGE_PAGE_BYTES = 2 << 20
_SLACK_BYTES = 192 << 20
_STEP_SLACK_BYTES = 64 << 20
_STATM = Path("/proc/self/statm")
_LIBC = ctypes.CDLL(None)


def ask_for_huge_pages(array: Array) -> None:
    """Faulting in fresh memory 4 kB at a time takes longer than reading into it. NumPy asks this for its own."""
    if sys.platform == "linux" and array.nbytes >= _HUGE_PAGE_BYTES:
        address = array.ctypes.data
        skip = -address % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(array.nbytes - skip), mmap.MADV_HUGEPAGE)


def are_equal(these: Array, those: Array) -> bool:
    """Compares contiguous arrays of bytes. NumPy would make a temporary of their size, and never stop early."""
    addresses = (ctypes.c_void_p(array.ctypes.data) for array in (these, those))
    return these.nbytes == those.nbytes and not _LIBC.memcmp(*addresses, ctypes.c_size_t(these.nbytes))


def resident_bytes() -> int:
    return int(_STATM.read_text().split()[1]) * mmap.PAGESIZE if _STATM.exists() else 0


def give_back_above(resident: int, slack: int = _SLACK_BYTES) -> bool:
    """glibc keeps a replaced value's memory for the thread that made it, where the next value cannot reuse it.

    It has some slack, because the pages that are given back are dear to get again. Gives whether it was exceeded.
    """
    is_above = resident_bytes() > resident + slack
    if is_above and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    return is_above


class Trimmer:
    """Keeps a process near the memory that one step needs.

    A step with a sharded optimizer frees tensors of several sizes on many threads, and glibc keeps more of that
    memory with each step. Left alone, that grows to all that the sharding saves.
    """

    def __init__(self) -> None:
        # What is resident after a step that began with nothing to give back. Building and tracing leave much, so
        # the first step always counts as grown.
        self._needed: int | None = 0
        self.is_on = False

    def after_step(self) -> None:
        if not self.is_on:
            return
        if self._needed is None:
            self._needed = resident_bytes()
        elif give_back_above(self._needed, _STEP_SLACK_BYTES):
            self._needed = None  # the program itself may have grown
