"""A worker's lines to the coordinator and to its peers: one for each attempt that its process serves."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import ray
from ray.actor import ActorHandle

from shardpoint.protocol.messages import Failed, NotFinite, PartWanted, Request, Standing
from shardpoint.protocol.worker import HaltedError, PartAnswer, Settings
from shardpoint.runs.reader import Files
from shardpoint_workers.job_files import JobFiles
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.messages import Assignment, InMemory
from shardpoint_workers.output import flush_output
from shardpoint_workers.ray_data.feed import Feed
from shardpoint_workers.snapshots.memory import SharedMemory, SnapshotFiles


class Line(Mailbox):
    """Is what the loop knows as its Peers. A standby's has no attempt yet, and holds back what it has to say."""

    assignment: Assignment
    settings: Settings

    def __init__(self, abort: Callable[[], None]) -> None:
        super().__init__(self._interrupt)
        self._abort, self.has_opened = abort, threading.Event()
        self.attempt: int | None = None
        self.has_stood = False  # whether it has told of its Standing, which follows its first step
        self.is_open = False  # from its assignment until the worker has left the attempt
        self.memory: SharedMemory | None = None
        self.files: JobFiles | None = None
        self.answer: Callable[[PartWanted], PartAnswer] | None = None
        self.feed = Feed(lambda: self._actors)
        self.after_step: Callable[[int], bool] = lambda step: False  # It tells whether it wants a sync point.

    def open(self, assignment: Assignment) -> None:
        self.assignment, self.rank, self.settings = assignment, assignment.rank, assignment.role.settings
        self.memory = SharedMemory(assignment, self) if self.settings.config.recovery.takes_snapshots else None
        self.is_open = True
        self.has_opened.set()

    def _interrupt(self) -> None:
        self._abort()
        self.feed.end()

    def close(self) -> None:
        """The keeper has the snapshots that are still needed."""
        self.is_open, self.memory, self.answer = False, None, None

    @functools.cached_property
    def _actors(self) -> list[ActorHandle]:
        return list(ray.get(self.assignment.workers))

    def fetch(self, rank: int, wanted: PartWanted) -> PartAnswer:
        if self.is_halted:
            raise HaltedError
        with contextlib.suppress(ray.exceptions.RayActorError):  # the coordinator then ends the attempt
            return cast(PartAnswer, ray.get(self._actors[rank].part.remote(wanted)))
        return None

    def answer_with(self, answer: Callable[[PartWanted], PartAnswer]) -> None:
        self.answer = answer

    def ask(self, request: Request) -> Any:
        flush_output()
        if isinstance(request, NotFinite) and self.memory:
            request = dataclasses.replace(request, snapshot=self.memory.newest)
        return super().ask(request)

    def must_sync(self, step: int, wanted: bool) -> bool:
        return super().must_sync(step, self.after_step(step) or wanted)

    def send(self, message: object) -> None:
        self.has_stood |= isinstance(message, Standing)
        super().send(message)

    def report(self, failed: Failed) -> None:
        flush_output()
        self.send(dataclasses.replace(failed, snapshot=self.memory.newest if self.memory else None))

    def keep_files(self, is_last: bool = False) -> None:
        if self.files:
            self.files.keep(is_last)

    def buffers(self) -> list[Any]:
        return self.memory.buffers if self.memory else []

    def open_snapshot(self, source: InMemory) -> Files:
        return SnapshotFiles(source, lambda: self.is_halted)


class Lines:
    """Ray's threads may overtake each other, so any call of an attempt may be the first."""

    def __init__(self) -> None:
        self.abort: Callable[[], None] = lambda: None  # the collectives
        self.current, self._changed = Line(lambda: self.abort()), threading.Condition()

    def of(self, attempt: int) -> Line:
        with self._changed:
            if self.current.attempt is not None and attempt != self.current.attempt:
                if attempt < self.current.attempt:
                    return Line(lambda: None)  # which nobody reads
                self.current = Line(lambda: self.abort())
            self.current.attempt = attempt
            return self.current

    def open(self, assignment: Assignment) -> None:
        with self._changed:
            self.of(assignment.attempt).open(assignment)
            self._changed.notify_all()

    def wait(self) -> Line:
        """Waits until the worker has an attempt."""
        with self._changed:
            self._changed.wait_for(lambda: self.current.is_open)
            return self.current
