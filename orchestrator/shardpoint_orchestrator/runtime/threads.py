"""Threads that work off the runtime's loop, so that nothing which can block is done on it."""

import functools
import queue
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from shardpoint.errors import ShardpointError
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.machine.events import Event, Request

Post = Callable[[Event], None]


def guarded(post: Post, work: Callable[[], object]) -> None:
    """An error that nobody expected ends the run, which then still saves what it can."""
    try:
        work()
    except ShardpointError as error:
        post(Request(error))
    except Exception:
        post(Request(ShardpointError(f"the coordinator met an unexpected error:\n{traceback.format_exc()}")))


class TaskQueue:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._ended = in_background(self._work)

    def submit(self, task: Callable[..., object], *args: object) -> None:
        self._tasks.put(functools.partial(task, *args))

    def when_done(self, call: Any, task: Callable[[Future[Any]], object]) -> None:
        """Runs the task here once a call to a Ray actor has ended."""
        call.future().add_done_callback(functools.partial(self.submit, task))

    def close(self, patience: float) -> None:
        """Waits so long for the tasks so far. Later ones are never done."""
        self._tasks.put(None)
        wait([self._ended], patience)

    def _work(self) -> None:
        while task := self._tasks.get():
            guarded(self._post, task)
