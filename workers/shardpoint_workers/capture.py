"""Keeping all that a worker's process prints in a file, from which its node's keeper can read it even after a crash."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

_CHUNK_BYTES, _FILE_BYTES = 256 << 10, 32 << 20
_DUMP_SIGNAL, _DUMP_SECONDS = signal.SIGWINCH, 0.3  # A worker has no terminal, and by default that signal does nothing.


class Output(NamedTuple):
    pid: int
    inode: int  # of the file, which shows that the id has not come to mean another process


class Chunk(NamedTuple):
    data: bytes
    skipped: int  # the bytes before it that are left out
    end: int
    is_last: bool


def capture_output() -> Output:
    """Points the descriptors of standard output and standard error to a file without a name."""
    with tempfile.TemporaryFile() as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)  # so that the reader may empty it
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.register(_DUMP_SIGNAL, 2)
    return Output(os.getpid(), os.fstat(2).st_ino)


class Outputs:
    """Reads the files of one node's workers."""

    def __init__(self) -> None:
        self._open: dict[Output, int] = {}
        self._lock = threading.Lock()

    def read(self, offsets: Mapping[Output, int]) -> dict[Output, Chunk]:
        """Gives the newest of what follows each offset, and lets go of the files that are not asked for."""
        with self._lock:
            for output in self._open.keys() - offsets.keys():
                os.close(self._open.pop(output))
            return {output: self._chunk(output, offset) for output, offset in offsets.items()}

    def _chunk(self, output: Output, offset: int) -> Chunk:
        is_alive = _is_alive(output)  # before the read, so that the last chunk has the last words
        if is_alive and output not in self._open:
            with contextlib.suppress(OSError):
                self._open[output] = os.open(_path(output), os.O_RDWR)
        if (file := self._open.get(output)) is None:
            return Chunk(b"", 0, offset, not is_alive)
        size = os.fstat(file).st_size
        offset = offset if offset <= size else 0  # The program has opened /dev/stdout anew, which empties it.
        start = max(offset, size - _CHUNK_BYTES)
        data = os.pread(file, size - start, start)
        if size > _FILE_BYTES:
            os.ftruncate(file, size := 0)
        return Chunk(data, start - offset, size, not is_alive)


def dump_stacks(output: Output) -> str:
    """Has a process print its threads' stacks, and gives that text. It works while one thread holds the interpreter."""
    with contextlib.suppress(OSError):
        if _is_alive(output):
            with open(_path(output), errors="replace") as file:
                file.seek(0, os.SEEK_END)
                os.kill(output.pid, _DUMP_SIGNAL)
                time.sleep(_DUMP_SECONDS)
                return file.read(_CHUNK_BYTES)
    return ""


def _path(output: Output) -> str:
    return f"/proc/{output.pid}/fd/2"


def _is_alive(output: Output) -> bool:
    try:
        return os.stat(_path(output)).st_ino == output.inode
    except OSError:
        return False
