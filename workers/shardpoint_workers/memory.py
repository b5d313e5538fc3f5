"""Snapshots in shared memory: writing them so that they outlive this process, and reading them back."""

import contextlib
import dataclasses
import io
import itertools
import mmap
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import ray

from shardpoint.errors import DamagedError
from shardpoint.format.dtypes import Array
from shardpoint.plan.writes import WriteItem
from shardpoint.stores.backend import Readable
from shardpoint_workers.keeper import STAMP_BYTES
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.messages import GENERATIONS, Assignment, InMemory, NoRoom, SnapshotTaken

if TYPE_CHECKING:
    from shardpoint.saving.snapshot import Snapshot

_FOLDER = "/dev/shm"
_KEEPER_SECONDS = 10


class SharedMemory:
    """One worker's generations of snapshots."""

    def __init__(self, assignment: Assignment, mailbox: Mailbox) -> None:
        self._keeper, self._mailbox = assignment.keeper, mailbox
        self._copies_on_node = GENERATIONS * assignment.neighbours
        self._pieces: list[WriteItem] | None = None
        self._stamps = itertools.count(1)
        self._has_room = True
        self.buffers = [_Buffer(self, f"{assignment.attempt}/{assignment.rank}/{n}") for n in range(GENERATIONS)]

    def allocate(self, size: int) -> IO[bytes] | None:
        """Claims the pages now: touching one that the file system cannot give would be a bus error."""
        if not self._has_room:
            return None
        try:
            if sys.platform != "linux":
                raise OSError("they need Linux")
            total, needed = shutil.disk_usage(_FOLDER).total, size * self._copies_on_node
            if total < needed:
                raise OSError(f"{_FOLDER} has {total / 1e6:,.0f} MB, and they need {needed / 1e6:,.0f} MB")
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile(dir=_FOLDER))
                os.posix_fallocate(file.fileno(), 0, size)
                on_failure.pop_all()
            return file
        except OSError as error:
            self._has_room = False
            self._mailbox.send(NoRoom(f"{_FOLDER}: {error.strerror}" if error.strerror else str(error)))
            return None

    def hand_over(self, buffer: "_Buffer") -> None:
        if buffer.file is not None:
            # If the keeper is gone, the coordinator will name another.
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(
                    self._keeper.hold.remote(buffer.name, os.getpid(), buffer.file.fileno()), timeout=_KEEPER_SECONDS
                )

    def change_keeper(self, keeper: Any) -> None:
        self._keeper = keeper
        for buffer in self.buffers:
            self.hand_over(buffer)

    def announce(self, name: str, header: Array, snapshot: "Snapshot") -> None:
        header[0] = stamp = next(self._stamps)
        report, lasting = snapshot.report, None
        if report.items is not self._pieces:  # each plan has its own
            self._pieces, lasting = report.items, pickle.dumps((report.outline, report.items))
        rest = pickle.dumps(dataclasses.replace(report, outline=None, items=[], fingerprints={}))
        step, is_stopped = report.progress.step, report.progress.stopped_before is not None
        self._mailbox.send(SnapshotTaken(step, name, stamp, snapshot.offsets, rest, lasting, is_stopped))


class _Buffer:
    def __init__(self, memory: SharedMemory, name: str) -> None:
        self.name = name
        self.file: IO[bytes] | None = None
        self._memory = memory
        self._mapped = np.empty(0, np.uint8)

    def reserve(self, size: int) -> Array:
        self._mapped[:STAMP_BYTES] = 0
        if len(self._mapped) < STAMP_BYTES + size:
            capacity = STAMP_BYTES + size + size // 64 + (1 << 16)  # with room for Python state to grow
            self.file, self._mapped = self._memory.allocate(capacity), np.empty(0, np.uint8)
            if self.file is None:
                return np.empty(size, np.uint8)
            self._mapped = np.frombuffer(mmap.mmap(self.file.fileno(), capacity), np.uint8)
            self._memory.hand_over(self)
        return self._mapped[STAMP_BYTES:]

    def complete(self, snapshot: "Snapshot") -> None:
        if self.file is not None:
            self._memory.announce(self.name, self._mapped[:8].view("<u8"), snapshot)


class SnapshotFiles:
    """A snapshot as the data files of a checkpoint, so that it is restored, and verified, as one."""

    remote = False

    def __init__(self, source: InMemory) -> None:
        self.url = f"the snapshot of step {source.step}"
        self._source = source
        self._node = ray.get_runtime_context().get_node_id()

    def name(self, file: int) -> str:
        return f"part {file} of {self.url}"

    def size(self, file: int) -> int:
        return self._source.files[file].size if file < len(self._source.files) else len(self._source.last_file)

    def stream(self, file: int, start: int, size: int, consume: Callable[[Readable], None]) -> None:
        if file == len(self._source.files):
            consume(io.BytesIO(self._source.last_file[start : start + size]))
            return
        place = self._source.files[file]
        offset = STAMP_BYTES + place.offset + start
        try:
            if place.node != self._node:
                consume(io.BytesIO(ray.get(place.keeper.read.remote(place.buffer, offset, size))))
                return
            with open(place.path, "rb", buffering=0) as memory:
                memory.seek(offset)
                consume(memory)
        except (OSError, EOFError, ray.exceptions.RayError) as error:
            raise DamagedError(f"{self.name(file)} is gone with its keeper") from error
