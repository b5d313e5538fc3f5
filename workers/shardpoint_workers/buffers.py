"""How a buffer describes the snapshot in it: a header, the data files, and then the worker's report."""

import contextlib
import os
import struct
import tempfile
from typing import IO

from crc32c import crc32c

from shardpoint.plan.snapshots import Part, SnapshotId

FOLDER = "/dev/shm"
GENERATIONS = 3  # of snapshots: one being written, one being uploaded or behind a slower worker, and one whole
BUFFER = ""  # its key among the files of a snapshot, where the steady ones go by their SHA-256
HEADER_BYTES = 64  # all zero while the buffer is being written

# The step, stopped_before and attempt; the number of workers, the rank and the covered rank; where the report lies.
_FIELDS = struct.Struct("<3Q3i2Q")


def allocate(size: int) -> IO[bytes]:
    """A file without a name. Its pages are claimed now: touching one that cannot be had would be a bus error."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=FOLDER))
        os.posix_fallocate(file.fileno(), 0, size)
        on_failure.pop_all()
    return file


def header(part: Part, report_at: int, report_size: int) -> bytes:
    covered = next((rank for rank in part.data if rank != part.rank), -1)
    fields = _FIELDS.pack(*part.snapshot, part.workers, part.rank, covered, report_at, report_size)
    return fields + crc32c(fields).to_bytes(4, "little")


def read_header(name: str, descriptor: int) -> tuple[Part, int, int] | None:
    """What the buffer holds, and where its report lies. None if it is being written, or its writer died meanwhile."""
    data = os.pread(descriptor, _FIELDS.size + 4, 0)
    if crc32c(data[:-4]).to_bytes(4, "little") != data[-4:]:
        return None
    step, stopped_before, attempt, workers, rank, covered, report_at, report_size = _FIELDS.unpack(data[:-4])
    ranks = (rank,) if covered < 0 else (rank, covered)
    return Part(SnapshotId(step, stopped_before, attempt), name, workers, rank, ranks), report_at, report_size
