"""A worker's end of its line to the coordinator, and the agreement on where all workers meet.

To make all workers act on one step, the coordinator asks each to hold at its next step boundary and to say which that
is. It names the furthest as the place to meet. Until someone asks, a boundary costs one look at a flag.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from shardpoint.training.protocol import Topic
from shardpoint_workers.messages import Gather, SyncWanted

_LINGER_SECONDS = 0.1  # routine messages wait for company
_HEARTBEAT_SECONDS = 1.0


class Mailbox:
    def __init__(self) -> None:
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._answers: dict[Topic, queue.SimpleQueue[Any]] = {topic: queue.SimpleQueue() for topic in Topic}
        self._changed = threading.Condition()
        self._passed = 0
        self._holding = False
        self._meet_at: int | None = None

    def send(self, message: Any) -> None:
        self._outbox.put(message)
        self._urgent.set()

    def tell(self, message: Callable[[], Any]) -> None:
        self._outbox.put(message)

    def collect(self) -> list[Any]:
        """What there is to send. It returns within a second even if there is nothing, as a sign of life."""
        deadline = time.monotonic() + _HEARTBEAT_SECONDS
        while not self._urgent.wait(_LINGER_SECONDS) and self._outbox.empty() and time.monotonic() < deadline:
            pass
        self._urgent.clear()
        messages = [self._outbox.get() for _ in range(self._outbox.qsize())]
        return [message() if callable(message) else message for message in messages]

    def gather(self, topic: Topic, payload: Any) -> Any:
        if topic is Topic.MEET:
            with self._changed:
                self._passed = payload.step
        self.send(Gather(topic, payload))
        return self._answers[topic].get()

    def answer(self, topic: Topic, value: Any) -> None:
        if topic is not Topic.HOLD:
            self._answers[topic].put(value)
            return
        with self._changed:
            self._meet_at, self._holding = value, False
            self._changed.notify_all()

    def hold(self) -> None:
        with self._changed:
            self._holding = True
            self.send(Gather(Topic.HOLD, self._passed + 1))

    def must_sync(self, step: int, wanted: bool) -> bool:
        with self._changed:
            if wanted and self._meet_at is None:
                self.send(SyncWanted())
            if wanted or self._holding:
                self._changed.wait_for(lambda: self._meet_at is not None)
            self._passed = step
            meets = self._meet_at == step
            if meets:
                self._meet_at = None
            return meets
