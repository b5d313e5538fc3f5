"""What a node's keeper does: it holds the snapshots of the workers there open, so that those outlive them.

A snapshot lies in a file without a name, so the memory is freed when the last process that has it open is gone.
"""

import contextlib
import functools
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from crc32c import crc32c
from ray.actor import ActorHandle

from shardpoint.errors import DamagedError, ShardpointError, plain
from shardpoint.plan.snapshots import Part, SnapshotId
from shardpoint_workers import capture
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.network import routes
from shardpoint_workers.snapshots import buffers, limits, processes

if TYPE_CHECKING:
    from shardpoint.plan.reports import Sent
    from shardpoint_workers.messages import FileToUpload

_COPY_BYTES = 16 << 20


class Destination(NamedTuple):
    url: str
    storage_options: dict[str, Any]
    environment: Forwarded
    claim: int


class _Watched(NamedTuple):
    descriptor: int  # of the process
    attempt: int
    is_killed: bool = False


class _Open:
    """Holds a file in shared memory. It is closed when nothing refers to it any more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


class SnapshotKeeper:
    def __init__(self) -> None:
        self._buffers: dict[str, dict[str, _Open]] = {}  # by name: the buffer, and the steady files of its snapshot
        self._by_inode = weakref.WeakValueDictionary[int, _Open]()
        self._reports: dict[str, tuple[Part, bytes]] = {}  # of workers on other nodes
        self._workers: dict[int, _Watched] = {}  # by process id
        self._lock, self._outputs = threading.RLock(), capture.Outputs()

    def check_routes(self, addresses: list[str]) -> dict[int, str]:
        """Runs here and not in the worker, whose interpreter may be busy or frozen."""
        return routes.faults(addresses)

    def read_output(self, offsets: Mapping[capture.Output, int]) -> dict[capture.Output, capture.Chunk]:
        return self._outputs.read(offsets)

    def dump_stacks(self, output: capture.Output) -> str:
        return capture.dump_stacks(output)

    def hold(self, name: str, pid: int, descriptors: Mapping[str, int]) -> None:
        """Opens a worker's files in place of those that had the name. With none, it only lets those go."""
        with self._lock:
            self._buffers.pop(name, None)
            if descriptors:
                self._buffers[name] = {key: self._opened(f"/proc/{pid}/fd/{one}") for key, one in descriptors.items()}

    def _opened(self, path: str) -> _Open:
        file = _Open(os.open(path, os.O_RDONLY))
        return self._by_inode.setdefault(os.fstat(file.descriptor).st_ino, file)

    def hold_report(self, part: Part, report: bytes) -> None:
        with self._lock:
            self._reports[part.name] = part, report

    def _headers(self) -> dict[str, tuple[Part, int, int] | None]:
        return {
            name: buffers.read_header(name, files[buffers.BUFFER].descriptor) for name, files in self._buffers.items()
        }

    def parts(self, ended: int, spared: Collection[int] = ()) -> list[Part]:
        self.end_workers(ended, spared)
        with self._lock:
            return [found[0] for found in (*self._headers().values(), *self._reports.values()) if found]

    def _find(self, name: str, snapshot: SnapshotId) -> tuple[dict[str, _Open], int, int]:
        with self._lock:
            files = self._buffers.get(name, {})
            found = buffers.read_header(name, files[buffers.BUFFER].descriptor) if files else None
        if found is None or found[0].snapshot != snapshot:
            raise DamagedError("a part of it is no longer in memory")
        return files, *found[1:]

    def describe(self, part: Part) -> tuple[bytes, dict[str, str]]:
        with self._lock:
            if self._reports.get(part.name, (None,))[0] == part:
                return self._reports[part.name][1], {}
            files, start, size = self._find(part.name, part.snapshot)
            paths = {key: f"/proc/{os.getpid()}/fd/{file.descriptor}" for key, file in files.items()}
            return self.read(part.name, buffers.BUFFER, start, size), paths

    def sizes(self, part: Part) -> dict[str, int]:
        files, *report = self._find(part.name, part.snapshot)
        return {key: os.fstat(file.descriptor).st_size for key, file in files.items()} | {buffers.BUFFER: sum(report)}

    def read(self, name: str, key: str, offset: int, size: int) -> bytes:
        with self._lock:
            file = self._buffers[name][key]
        return os.pread(file.descriptor, size, offset)

    def copy(self, keeper: ActorHandle, part: Part, name: str) -> float:
        """Takes a part from another keeper, and gives the seconds that it took. It is listed once it is whole."""
        began = time.monotonic()
        if not part.data:
            self.hold_report(part, ray.get(keeper.describe.remote(part))[0])
            return 0.0

        def fetch(key: str, size: int) -> _Open:
            with buffers.allocate(size) as file:
                for offset in range(0, size, _COPY_BYTES):
                    file.write(ray.get(keeper.read.remote(part.name, key, offset, min(_COPY_BYTES, size - offset))))
                file.flush()
                return _Open(os.dup(file.fileno()))

        with self._lock:
            steady = {
                key: file for files in self._buffers.values() for key, file in files.items() if key != buffers.BUFFER
            }
        files = {key: steady.get(key) or fetch(key, size) for key, size in ray.get(keeper.sizes.remote(part)).items()}
        ray.get(keeper.sizes.remote(part))  # it raises if the worker has begun to overwrite the buffer
        with self._lock:
            self._buffers[name] = files
        return time.monotonic() - began

    def upload(self, snapshot: SnapshotId, files: "list[FileToUpload]", to: Destination) -> "Sent | ShardpointError":
        # Most keepers never upload, and need not pay for these.
        import numpy as np

        from shardpoint.runs.log import require_visible
        from shardpoint.saving.upload import File, upload
        from shardpoint.stores.store import open_store

        @functools.cache
        def memory(name: str, key: str) -> Any:
            file = self._find(name, snapshot)[0][key]
            return np.frombuffer(mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)

        try:
            to.environment.adopt()
            parts = [
                File(
                    one.target,
                    memory(one.buffer, one.place.steady)[one.place.offset :][: one.size],
                    one.weights,
                    one.digest,
                    [
                        (rows, memory(one.buffer, buffers.BUFFER)[start + rows.changes.offset :][: rows.changes.size])
                        for rows, start in one.changed
                    ],
                )
                for one in files
            ]
            store = open_store(to.url, to.storage_options)
            require_visible(store, to.claim)
            for file, part in zip(files, parts, strict=True):  # a cover differs from its report if the replicas did
                is_other = len(part.data) != file.size or (file.digest and file.digest.sha256 != file.place.steady)
                if is_other or any(crc32c(part.data[at : at + size].data) != crc for at, size, crc in file.checks):
                    raise DamagedError("its part does not match the checksums in the report")
            with ThreadPoolExecutor(1) as thread:  # an upload lowers its thread's priority for good
                sent = thread.submit(upload, store, parts).result()
            for name in {file.buffer for file in files}:
                self._find(name, snapshot)  # nothing has written to it meanwhile
            return sent
        except Exception as error:
            return plain(error)
        finally:
            memory.cache_clear()

    def release(self, before_attempt: int, except_for: Collection[SnapshotId]) -> None:
        with self._lock:
            for name, found in self._headers().items():
                if int(name.partition("/")[0]) < before_attempt and not (found and found[0].snapshot in except_for):
                    del self._buffers[name]
            for name, (part, _) in list(self._reports.items()):
                if part.snapshot.attempt < before_attempt and part.snapshot not in except_for:
                    del self._reports[name]

    def watch_over(self, attempt: int, pid: int) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError), self._lock:
                earlier, self._workers[pid] = self._workers.get(pid), _Watched(processes.descriptor_of(pid), attempt)
                if earlier:
                    os.close(earlier.descriptor)

    def peak_of_workers(self) -> int:
        """Gives the sum of the most memory that each has had."""
        with self._lock:
            return sum(limits.resident(pid, "VmHWM") for pid in self._workers)

    def end_workers(self, up_to_attempt: int, spared: Collection[int] = ()) -> None:
        """Kills them, but for those with these process ids. Ray asks an actor to exit, which a frozen one cannot do."""
        with self._lock:
            for pid, worker in self._workers.items():
                if worker.attempt <= up_to_attempt and pid not in spared:
                    self._workers[pid] = worker._replace(is_killed=True)
                    with contextlib.suppress(ProcessLookupError):
                        processes.kill(worker.descriptor)
            self.have_exited()

    def have_exited(self) -> bool:
        """Tells whether all that it has killed are gone. One holds its accelerators until then, perhaps for seconds."""
        with self._lock:
            for pid in [pid for pid, worker in self._workers.items() if processes.has_exited(worker.descriptor)]:
                os.close(self._workers.pop(pid).descriptor)
            return not any(worker.is_killed for worker in self._workers.values())
