"""Snapshots in shared memory: writing them so that they outlive this process, and reading them back."""

import dataclasses
import io
import logging
import mmap
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import ray

from shardpoint.errors import DamagedError
from shardpoint.format.dtypes import Array
from shardpoint.plan.arrangement import FileId
from shardpoint.plan.reports import WorkerReport
from shardpoint.plan.snapshots import COPY, Part, SnapshotId
from shardpoint.plan.writes import WriteItem
from shardpoint.protocol.messages import Moment, NoRoom
from shardpoint.saving.snapshot import Block, Snapshot, suits
from shardpoint.stores.backend import Readable
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.messages import Assignment, InMemory, Keepers, MemoryFile, Place
from shardpoint_workers.snapshots import buffers
from shardpoint_workers.snapshots.buffers import BUFFER, FOLDER, GENERATIONS, HEADER_BYTES

logger = logging.getLogger("shardpoint")

_KEEPER_SECONDS = 10
_AGAIN_SECONDS = 0.2
_SLOWEST_COPY = 10e6  # bytes a second
_UNANSWERED_REPORTS = 2 * GENERATIONS  # beyond which a covering keeper gets no more, until it answers


def unpack_report(data: bytes) -> tuple[WorkerReport, dict[FileId, Place]]:
    """Gives the report, and where each file begins. These pickles come from our own workers, and were never stored."""
    stream = io.BytesIO(data)
    lasting, (report, places) = pickle.load(stream), pickle.load(stream)
    report.outline, report.items, report.learned = lasting
    return report, places


class SharedMemory:
    def __init__(self, assignment: Assignment, mailbox: Mailbox) -> None:
        self._assignment, self._keepers, self._mailbox = assignment, assignment.keepers, mailbox
        self._lasting: tuple[list[WriteItem] | None, bytes] = None, b""
        self._sent: list[Any] = []
        self._copying: Any = None
        self._has_room = self._can_copy = True
        self._handing_over = threading.Lock()
        self.newest: Moment | None = None
        self.buffers = [_Buffer(self, f"{assignment.attempt}/{assignment.rank}/{n}") for n in range(GENERATIONS)]

    def allocate(self, size: int, needed: int = 0) -> IO[bytes] | None:
        """`needed` is what all of this worker's snapshots will take."""
        if not self._has_room:
            return None
        try:
            if sys.platform != "linux":
                raise OSError("they need Linux")
            return buffers.allocate(size, needed * self._assignment.neighbours)
        except OSError as error:
            self.give_up(error)
            return None

    def give_up(self, error: OSError) -> None:
        if self._has_room:
            self._has_room = False
            self._mailbox.send(NoRoom(f"{FOLDER}: {error.strerror}" if error.strerror else str(error)))

    def hand_over(self, buffer: "_Buffer") -> None:
        with self._handing_over:  # so that the keeper ends up with the newest files
            files = buffer.files
            descriptors = {key: file.fileno() for key, file in files.items()}
            call = self._keepers.own.hold.remote(buffer.name, os.getpid(), descriptors)
            ray.wait([call], num_returns=1, timeout=_KEEPER_SECONDS)  # one that is gone will be replaced

    def change_keepers(self, keepers: Keepers) -> None:
        self._keepers, self._sent, self._can_copy = keepers, [], True
        for buffer in self.buffers:
            self.hand_over(buffer)

    def wait_for_copy(self, size: int) -> float:
        """Gives the seconds that it took. Without it, the loss of this node means going back to the checkpoint."""
        copying, self._copying = self._copying, None
        try:
            return 0.0 if copying is None else float(ray.get(copying, timeout=_KEEPER_SECONDS + size / _SLOWEST_COPY))
        except ray.exceptions.RayActorError:
            pass  # a keeper has died, and another will be introduced
        except ray.exceptions.RayError as error:
            if isinstance(error, OSError):  # there is no room, or the copy has not ended in time
                self._can_copy = False
                cause = getattr(error, "cause", None)
                reason = (getattr(cause, "strerror", None) or str(cause)) if cause else "it is too slow"
                logger.warning(
                    "the sharded state of worker %d on %s is no longer copied to another node (%s). Losing this node "
                    "will mean going back to the last checkpoint", self._assignment.rank, socket.gethostname(), reason,
                )  # fmt: skip
        return 0.0

    def describe(self, name: str, snapshot: Snapshot) -> tuple[Part, bytes]:
        report = snapshot.report
        if report.items is not self._lasting[0]:  # each plan has its own
            self._lasting = report.items, pickle.dumps((report.outline, report.items, report.learned))
        rest = dataclasses.replace(report, outline=None, items=[], learned=set())
        identity = SnapshotId(*Moment.of(report.progress), self._assignment.attempt)
        part = Part(identity, name, report.layout.workers, snapshot.rank, snapshot.ranks)
        places = {file: Place(BUFFER, HEADER_BYTES + offset) for file, offset in snapshot.offsets.items()}
        places |= {file: Place(steady.digest.sha256, 0) for file, steady in snapshot.steady.items()}
        return part, self._lasting[1] + pickle.dumps((rest, places))

    def announce(self, part: Part, report: bytes, is_sharded: bool) -> None:
        """A cover on another node has this worker's replicated bytes, but not its checksums or its own values.

        Sharded bytes are nowhere else, so then the cover's keeper copies the buffer, and any steady file
        that it lacks.
        """
        self.newest = Moment(*part.snapshot[:3])
        if self._keepers.covering is None:
            return
        if is_sharded:
            if self._can_copy:
                self._copying = self._keepers.covering.copy.remote(self._keepers.own, part, part.name + COPY)
            return
        if len(self._sent) >= _UNANSWERED_REPORTS:
            self._sent = ray.wait(self._sent, num_returns=len(self._sent), timeout=0)[1]
        if len(self._sent) < _UNANSWERED_REPORTS:
            copy = part._replace(name=f"{part.name}/report", data=())
            self._sent.append(self._keepers.covering.hold_report.remote(copy, report))


def _mapped(file: IO[bytes], size: int) -> Array:
    return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)


class _Buffer:
    def __init__(self, memory: SharedMemory, name: str) -> None:
        self.name = name
        self.files: dict[str, IO[bytes]] = {}  # its own, and the steady ones of its snapshot, as the keepers have them
        self._memory = memory
        self._mapped = np.empty(0, np.uint8)
        self._size = 0

    def _hand_over(self, files: dict[str, IO[bytes]]) -> None:
        if files != self.files:
            self.files = files
            self._memory.hand_over(self)

    def reserve(self, size: int, steady: int = 0) -> Array:
        self._mapped[:HEADER_BYTES] = 0
        self._size = size + steady
        if not suits(len(self._mapped), HEADER_BYTES + size):
            self._mapped = np.empty(0, np.uint8)
            self._hand_over({})  # which frees the old one first
            capacity = HEADER_BYTES + size + size // 64 + (1 << 16)  # with room for Python state to grow
            file = self._memory.allocate(capacity, capacity * GENERATIONS + steady)
            if file is None:
                return np.empty(size, np.uint8)
            self._mapped = _mapped(file, capacity)
            self._hand_over({BUFFER: file})
        return self._mapped[HEADER_BYTES:]

    def allocate(self, size: int) -> Block:
        file = self._memory.allocate(size)
        return Block(np.empty(size, np.uint8) if file is None else _mapped(file, size), file)

    def complete(self, snapshot: Snapshot) -> None:
        steady = {file.digest.sha256: file.block.handle for file in snapshot.steady.values()}
        if not self.files or None in steady.values():
            return
        self._hand_over({BUFFER: self.files[BUFFER], **steady})
        part, report = self._memory.describe(self.name, snapshot)
        try:
            if os.pwrite(self.files[BUFFER].fileno(), report, len(self._mapped)) < len(report):
                raise OSError(f"{FOLDER} is full")
        except OSError as error:
            self._memory.give_up(error)
            return
        header = buffers.header(part, len(self._mapped), len(report))
        self._mapped[: len(header)] = np.frombuffer(header, np.uint8)
        self._memory.announce(part, report, snapshot.is_sharded)

    def settle(self) -> float:
        return self._memory.wait_for_copy(self._size)


class SnapshotFiles:
    """Shows a snapshot as the data files of a checkpoint, so that it is restored, and verified, as one."""

    remote = False

    def __init__(self, source: InMemory, is_halted: Callable[[], bool] = bool) -> None:
        self.url = f"the snapshot of step {source.step}"
        self._source, self._is_halted = source, is_halted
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
        offset = place.place.offset + start
        try:
            if place.node != self._node:
                consume(io.BytesIO(self._fetch(place, offset, size)))
                return
            with open(place.path, "rb", buffering=0) as memory:
                memory.seek(offset)
                consume(memory)
        except (OSError, EOFError, ray.exceptions.RayError) as error:
            raise DamagedError(f"{self.name(file)} is gone with the process that held it") from error

    def _fetch(self, file: MemoryFile, offset: int, size: int) -> bytes:
        """A keeper that is out of reach still has the snapshot, as just after a partition has healed.

        If it stays so, the coordinator ends the attempt.
        """
        while True:
            try:
                return bytes(ray.get(file.keeper.read.remote(file.buffer, file.place.steady, offset, size)))
            except ray.exceptions.ActorUnavailableError:
                if self._is_halted():
                    raise
                time.sleep(_AGAIN_SECONDS)
