"""The actor that outlives a worker: it holds the worker's resources, and keeps its snapshots open.

A snapshot lies in a file without a name, so the memory is freed when the last process that has it open is gone.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Collection
from typing import NamedTuple

import ray

STAMP_BYTES = 64  # at the start of a buffer: which snapshot it holds, or zero while it is being written


class Place(NamedTuple):
    node: str
    accelerators: dict[str, list[str]]


class Held(NamedTuple):
    stamp: int
    path: str


class SnapshotKeeper:
    def __init__(self) -> None:
        self._buffers: dict[str, int] = {}
        self._trainer: int | None = None

    def place(self) -> Place:
        context = ray.get_runtime_context()
        return Place(context.get_node_id(), context.get_accelerator_ids())

    def live(self) -> None:
        """Never returns, so that the caller learns at once when this process is gone."""
        threading.Event().wait()

    def hold(self, name: str, pid: int, descriptor: int) -> None:
        opened = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDONLY)
        before, self._buffers[name] = self._buffers.get(name), opened
        if before is not None:
            os.close(before)

    def held(self) -> dict[str, Held]:
        return {
            name: Held(int.from_bytes(os.pread(descriptor, 8, 0), "little"), f"/proc/{os.getpid()}/fd/{descriptor}")
            for name, descriptor in list(self._buffers.items())
        }

    def read(self, name: str, offset: int, size: int) -> bytes:
        return os.pread(self._buffers[name], size, offset)

    def release(self, before_attempt: int, except_for: Collection[str]) -> None:
        for name in list(self._buffers):
            if int(name.partition("/")[0]) < before_attempt and name not in except_for:
                with contextlib.suppress(KeyError):
                    os.close(self._buffers.pop(name))

    def watch_over(self, pid: int) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._trainer = os.pidfd_open(pid)  # unlike a number, it can never come to mean another process

    def end_trainer(self) -> None:
        """Ray asks an actor to exit, which a frozen one cannot do."""
        trainer, self._trainer = self._trainer, None
        if trainer is not None and sys.platform == "linux":
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(trainer, signal.SIGKILL)
            os.close(trainer)
