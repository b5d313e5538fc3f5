"""The trainers of one attempt: starting them, hearing from them, and noticing when one is lost."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ray

from shardpoint.errors import ShardpointError
from shardpoint.training.protocol import Topic
from shardpoint_orchestrator.runtime.reservations import Reservation, Reservations, finished
from shardpoint_workers.messages import Assignment, Gather

_POLL_SECONDS = 0.1


class WorkerLostError(ShardpointError):
    """A failure that new workers may not meet."""


class Gathered(NamedTuple):
    topic: Topic
    payloads: list[Any]


class Group:
    def __init__(self, pool: Reservations, seats: list[Reservation]) -> None:
        self.seats = seats
        self.nodes = [seat.place.node if seat.place else "" for seat in seats]
        self._pool = pool
        self._trainers: list[Any] = []
        self._pids: dict[int, int] = {}
        self._calls: dict[Any, int] = {}
        self._heard = [time.monotonic()] * len(seats)
        self._gathering: dict[Topic, dict[int, Any]] = defaultdict(dict)

    def __len__(self) -> int:
        return len(self.seats)

    def start(self, assign: Callable[[int, list[str]], Assignment], check: Callable[[], None]) -> None:
        taken = [self._pool.take_standby(seat) for seat in self.seats]
        self._trainers = [trainer for trainer, _ in taken]
        waiting = {call: rank for rank, (_, call) in enumerate(taken)}
        addresses, retried = [""] * len(self), set()
        while waiting:
            check()
            for call in finished(waiting, _POLL_SECONDS):
                rank = waiting.pop(call)
                try:
                    addresses[rank], self._pids[rank] = ray.get(call)
                    self.seats[rank].keeper.watch_over.remote(self._pids[rank])
                except ray.exceptions.RayError as error:
                    if rank in retried:
                        raise WorkerLostError(f"worker {rank} could not start: {error}") from None
                    retried.add(rank)  # a standby may have died while it waited
                    self._trainers[rank], call = self._pool.take_standby(self.seats[rank])
                    waiting[call] = rank
        for rank, trainer in enumerate(self._trainers):
            trainer.start.remote(assign(rank, addresses))
            self._calls[trainer.collect.remote()] = rank
        self._heard = [time.monotonic()] * len(self)

    def receive(self) -> Iterator[tuple[int, Any]]:
        """Messages with their sender's rank. A gather comes as one, once every worker has sent its part."""
        for call in finished(self._calls, _POLL_SECONDS):
            rank = self._calls.pop(call)
            try:
                messages = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                raise ShardpointError(f"worker {rank} could not report what it logged: {error.cause}") from None
            except ray.exceptions.RayError as error:
                raise WorkerLostError(f"worker {rank} died: {_cause(error)}") from None
            self._heard[rank] = time.monotonic()
            self._calls[self._trainers[rank].collect.remote()] = rank
            for message in messages:
                if not isinstance(message, Gather):
                    yield rank, message
                    continue
                parts = self._gathering[message.topic]
                parts[rank] = message.payload
                if len(parts) == len(self):
                    del self._gathering[message.topic]
                    yield rank, Gathered(message.topic, [parts[sender] for sender in range(len(self))])

    def waiting_in(self, topic: Topic) -> list[int]:
        return list(self._gathering.get(topic, ()))

    def silence(self) -> tuple[int, float]:
        """The worker that has been silent for longest, and for how many seconds."""
        rank = min(range(len(self)), key=self._heard.__getitem__)
        return rank, time.monotonic() - self._heard[rank]

    def answer(self, topic: Topic, value: Any) -> None:
        shared = ray.put(value) if topic is Topic.RESTORE and len(self) > 8 else value  # a catalog may be large
        self.answer_each(topic, [shared] * len(self))

    def answer_each(self, topic: Topic, values: Sequence[Any]) -> None:
        for trainer, value in zip(self._trainers, values, strict=True):
            trainer.answer.remote(topic, value)

    def hold(self) -> None:
        for trainer in self._trainers:
            trainer.hold.remote()

    def introduce_keeper(self, seat: Reservation) -> None:
        if seat in self.seats and self._trainers:
            rank = self.seats.index(seat)
            if seat.place and seat.place.node == self.nodes[rank]:  # on another node, the id is another process's
                seat.keeper.watch_over.remote(self._pids[rank])
                self._trainers[rank].change_keeper.remote(seat.keeper)

    def end(self) -> None:
        """Waits for the keepers' kills, so that no snapshot changes after it has been chosen."""
        kills = [seat.keeper.end_trainer.remote() for seat in self.seats if seat.place]
        for trainer in self._trainers:
            ray.kill(trainer)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(kills, timeout=2)


def _cause(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "its node ran out of memory, and Ray ended it"
    if any(phrase in text for phrase in ("node has died", "node was terminated", "marked dead")):
        return "its node is gone"
    return "its process was killed or crashed, perhaps for lack of memory"
