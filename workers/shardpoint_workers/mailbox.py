"""A worker's end of its line to the coordinator, and the agreement on sync points.

To make all workers act on one step, the coordinator asks each to hold at its next step boundary and to say which that
is. It names the furthest as the sync point. Until someone asks, a boundary costs one look at a flag.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from shardpoint.protocol import messages as m
from shardpoint.protocol.worker import HaltedError, Ticket

_LINGER_SECONDS = 0.1  # routine messages wait for company
_HEARTBEAT_SECONDS = 1.0
_BUSY_SHARE = 0.2  # of a core. A worker that waits uses about a hundredth


class Mailbox:
    """Serves one attempt."""

    rank = 0

    def __init__(self, on_halt: Callable[[], None] = lambda: None) -> None:
        self._on_halt, self._is_at_barrier, self.is_halted = on_halt, False, False
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._early: dict[int, object] = {}  # by sequence number: Ray's threads may overtake each other
        self._received = self._batches = self._passed = 0
        self._holding = False
        self._sync_at: int | None = None
        self._ticket = Ticket()
        self._looked_at = time.monotonic(), time.process_time()
        self.has_printed = False
        self.asked = 0

    def send(self, message: object) -> None:
        self._outbox.put(message)
        self._urgent.set()

    def tell(self, message: Callable[[], object]) -> None:
        self._outbox.put(message)

    def collect(self) -> tuple[int, tuple[object, ...]]:
        """Gives the next batch and its number within a second, even if it is empty, as a sign of life."""
        deadline = time.monotonic() + _HEARTBEAT_SECONDS
        while not self._urgent.wait(_LINGER_SECONDS) and self._outbox.empty() and time.monotonic() < deadline:
            pass
        self._urgent.clear()
        messages = [self._outbox.get() for _ in range(self._outbox.qsize())]
        self._batches += 1
        return self._batches, (*self._sign_of_work(), *(one() if callable(one) else one for one in messages))

    def _sign_of_work(self) -> list[m.Working]:
        seconds, used = time.monotonic() - self._looked_at[0], time.process_time() - self._looked_at[1]
        if seconds < _HEARTBEAT_SECONDS:
            return []
        has_worked = self.has_printed or used > _BUSY_SHARE * seconds
        self._looked_at, self.has_printed = (time.monotonic(), time.process_time()), False
        return [m.Working()] * has_worked

    def ask(self, request: m.Request) -> Any:
        if isinstance(request, m.SyncRequest):
            with self._changed:
                self._passed = request.step
        self._require_attempt()
        self._is_at_barrier = isinstance(request, m.Barrier)
        self.asked += not self._is_at_barrier  # which the survivors do not ask
        self.send(request)
        reply = self._replies.get()
        self._require_attempt()
        return reply

    def _require_attempt(self) -> None:
        if self.is_halted:
            raise HaltedError

    def wait_for_halt(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_halted)

    def new_ticket(self) -> Ticket:
        with self._changed:
            self._require_attempt()
            self._ticket = Ticket()
        return self._ticket

    def deliver(self, sequence: int, message: object) -> None:
        with self._changed:
            self._early[sequence] = message
            while self._received + 1 in self._early:
                self._received += 1
                self._take(self._early.pop(self._received))

    def _take(self, message: object) -> None:
        match message:
            case m.Hold():
                self._holding = True
                self.send(m.NextBoundary(self._passed + 1))
            case m.SyncAt(step):
                self._sync_at, self._holding = step, False
                self._changed.notify_all()
            case m.Decision():
                self._sync_at = None  # one that was named as a loop ended is void once the next begins
                self._replies.put(message)
            case m.WriteFiles():
                self._ticket.files.set_result(message)
            case m.SaveEnded():
                if not self._ticket.files.done():
                    self._ticket.files.set_result(None)
                self._ticket.ended.set()
            case m.Halt(ranks) if self.rank not in ranks:
                pass
            case m.Halt():
                self._on_halt()
                self.is_halted = True
                self._take(m.SaveEnded())
                self._replies.put(message)
                self._changed.notify_all()
            case m.Passed() if not self._is_at_barrier:
                pass
            case m.GoOn(_, staying) if self.rank in staying:
                pass
            case _:
                self._replies.put(message)

    def must_sync(self, step: int, wanted: bool) -> bool:
        with self._changed:
            if wanted and self._sync_at is None:
                self.send(m.SyncWanted())
            if wanted or self._holding:
                self._changed.wait_for(lambda: self._sync_at is not None or self.is_halted)
            self._require_attempt()
            self._passed = step
            syncs = self._sync_at is not None and self._sync_at <= step
            if syncs:
                self._sync_at = None
            return syncs
