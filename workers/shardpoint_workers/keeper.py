"""The actor that outlives a worker: it holds the worker's resources, and keeps its snapshots open.

A snapshot lies in a file without a name, so the memory is freed when the last process that has it open is gone.
"""

import contextlib
import mmap
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from crc32c import crc32c

from shardpoint.errors import DamagedError, ShardpointError, plain
from shardpoint.plan.snapshots import Part, SnapshotId
from shardpoint_workers import buffers, routes
from shardpoint_workers.accelerators import Environment, own_environment
from shardpoint_workers.environment import Forwarded

if TYPE_CHECKING:
    from shardpoint_workers.messages import FileToUpload

_COPY_BYTES = 16 << 20


class Site(NamedTuple):
    node: str
    host: str
    accelerators: Environment


class Destination(NamedTuple):
    url: str
    storage_options: dict[str, Any]
    environment: Forwarded
    claim: int


class SnapshotKeeper:
    def __init__(self) -> None:
        self._buffers: dict[str, int] = {}  # by name: a descriptor
        self._reports: dict[str, tuple[Part, bytes]] = {}  # of workers on other nodes
        self._workers: dict[int, int] = {}  # by attempt: a descriptor of the process
        self._lock = threading.RLock()  # the number of a descriptor that is closed may at once mean another file

    def site(self) -> Site:
        context = ray.get_runtime_context()
        host = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        return Site(context.get_node_id(), host, own_environment())

    def live(self) -> None:
        """Never returns, so that the caller learns at once when this process is gone."""
        threading.Event().wait()

    def check_routes(self, addresses: list[str]) -> dict[int, str]:
        """Here and not in the worker, whose interpreter TensorFlow blocks while it waits for its peers."""
        return routes.faults(addresses)

    def hold(self, name: str, pid: int, descriptor: int) -> None:
        self._adopt(name, os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDONLY))

    def _adopt(self, name: str, descriptor: int) -> None:
        with self._lock:
            before, self._buffers[name] = self._buffers.get(name), descriptor
            if before is not None:
                os.close(before)

    def hold_report(self, part: Part, report: bytes) -> None:
        with self._lock:
            self._reports[part.name] = part, report

    def parts(self, ended: int) -> list[Part]:
        self.end_workers(ended)
        with self._lock:
            headers = [buffers.read_header(name, descriptor) for name, descriptor in self._buffers.items()]
            return [found[0] for found in (*headers, *self._reports.values()) if found]

    def _header(self, name: str, snapshot: SnapshotId) -> tuple[Part, int, int]:
        with self._lock:
            found = buffers.read_header(name, self._buffers[name]) if name in self._buffers else None
        if found is None or found[0].snapshot != snapshot:
            raise DamagedError("a keeper no longer holds its part")
        return found

    def describe(self, part: Part) -> tuple[bytes, str]:
        """The worker's report, and the path by which a process on this node can read the buffer."""
        with self._lock:
            if self._reports.get(part.name, (None,))[0] == part:
                return self._reports[part.name][1], ""
            _, start, size = self._header(part.name, part.snapshot)
            return self.read(part.name, start, size), f"/proc/{os.getpid()}/fd/{self._buffers[part.name]}"

    def size(self, part: Part) -> int:
        return sum(self._header(part.name, part.snapshot)[1:])

    def read(self, name: str, offset: int, size: int) -> bytes:
        with self._lock:
            descriptor = os.dup(self._buffers[name])
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def copy(self, keeper: Any, part: Part, name: str) -> float:
        """Takes a part from another keeper, and gives the seconds that it took. It is listed once it is whole."""
        began = time.monotonic()
        if not part.data:
            self.hold_report(part, ray.get(keeper.describe.remote(part))[0])
            return 0.0
        size = ray.get(keeper.size.remote(part))
        with buffers.allocate(size) as file:
            for offset in range(0, size, _COPY_BYTES):
                file.write(ray.get(keeper.read.remote(part.name, offset, min(_COPY_BYTES, size - offset))))
            file.flush()
            ray.get(keeper.size.remote(part))  # it raises if the worker has begun to overwrite the buffer
            self._adopt(name, os.dup(file.fileno()))
        return time.monotonic() - began

    def upload(self, snapshot: SnapshotId, files: "list[FileToUpload]", to: Destination) -> list[str] | ShardpointError:
        """Gives the keys of the weights that are not finite, or what went wrong."""
        # Most keepers never upload, and need not pay for these.
        import numpy as np

        from shardpoint.runs.log import require_visible
        from shardpoint.saving.upload import File, upload
        from shardpoint.stores.store import open_store

        try:
            to.environment.adopt()
            memory = {}
            with self._lock:
                for name in {file.buffer for file in files}:
                    self._header(name, snapshot)
                    mapped = mmap.mmap(self._buffers[name], 0, access=mmap.ACCESS_READ)
                    memory[name] = np.frombuffer(mapped, np.uint8)[buffers.HEADER_BYTES :]
            store = open_store(to.url, to.storage_options)
            require_visible(store, to.claim)
            parts = [File(f.path, memory[f.buffer][f.offset : f.offset + f.size], f.weights) for f in files]
            for file, part in zip(files, parts, strict=True):  # a cover differs from its report if the replicas did
                if any(crc32c(part.data[start : start + size].data) != crc for start, size, crc in file.checks):
                    raise DamagedError("its part does not match the checksums in the report")
            with ThreadPoolExecutor(1) as thread:  # an upload lowers its thread's priority for good
                non_finite = thread.submit(upload, store, parts).result()
            for name in memory:
                self._header(name, snapshot)  # nothing has written to it meanwhile
            return non_finite
        except Exception as error:
            return plain(error)

    def release(self, before_attempt: int, except_for: Collection[SnapshotId]) -> None:
        with self._lock:
            for name, descriptor in list(self._buffers.items()):
                found = buffers.read_header(name, descriptor)
                if int(name.partition("/")[0]) < before_attempt and not (found and found[0].snapshot in except_for):
                    os.close(self._buffers.pop(name))
            for name, (part, _) in list(self._reports.items()):
                if part.snapshot.attempt < before_attempt and part.snapshot not in except_for:
                    del self._reports[name]

    def watch_over(self, attempt: int, pid: int) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError), self._lock:
                if attempt not in self._workers:
                    self._workers[attempt] = os.pidfd_open(pid)  # unlike a number, it can never mean another process

    def end_workers(self, up_to_attempt: int) -> None:
        """Ray asks an actor to exit, which a frozen one cannot do."""
        if sys.platform != "linux":
            return
        with self._lock:
            for attempt in [attempt for attempt in self._workers if attempt <= up_to_attempt]:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(self._workers[attempt], signal.SIGKILL)
                if _has_exited(self._workers[attempt]):
                    os.close(self._workers.pop(attempt))

    def have_exited(self, up_to_attempt: int) -> bool:
        """A process that was killed holds its accelerators until then, which may take seconds."""
        with self._lock:
            self.end_workers(up_to_attempt)
            return all(attempt > up_to_attempt for attempt in self._workers)


def _has_exited(process: int) -> bool:
    poll = select.poll()
    poll.register(process, select.POLLIN)
    return bool(poll.poll(0))
