"""How a buffer describes the snapshot in it: a header, the data files, and then the worker's report."""

import contextlib
import os
import shutil
import struct
import tempfile
from typing import IO

from crc32c import crc32c

from shardpoint.plan.snapshots import Part, SnapshotId
from shardpoint_workers.snapshots import limits

FOLDER = "/dev/shm"
GENERATIONS = 3  # of snapshots: one being written, one being uploaded or behind a slower worker, and one whole
BUFFER = ""  # its key among the files of a snapshot, where the steady ones go by their SHA-256
HEADER_BYTES = 64  # all zero while the buffer is being written

# The fields of a SnapshotId; the number of workers, the rank and the covered rank; where the report lies.
_FIELDS = struct.Struct("<2Q?Q3i2Q")


def allocate(size: int, total: int = 0) -> IO[bytes]:
    """Makes a file without a name, if there is room for it, and for the `total` of all snapshots on this node.

    Its pages are claimed now, since touching one that cannot be had would be a bus error.
    """
    if (room := shutil.disk_usage(FOLDER).total) < total:
        raise OSError(f"{FOLDER} has {room / 1e6:,.0f} MB, and they need {total / 1e6:,.0f} MB")
    limits.require_room(size, total)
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
    """Gives what the buffer holds, and where its report lies, or None if its writer has not finished."""
    data = os.pread(descriptor, _FIELDS.size + 4, 0)
    if crc32c(data[:-4]).to_bytes(4, "little") != data[-4:]:
        return None
    *identity, workers, rank, covered, report_at, report_size = _FIELDS.unpack(data[:-4])
    ranks = (rank,) if covered < 0 else (rank, covered)
    return Part(SnapshotId(*identity), name, workers, rank, ranks), report_at, report_size
