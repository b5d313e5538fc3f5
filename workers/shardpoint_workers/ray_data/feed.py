"""What a worker's loop gets for reading Ray Data: its execution on worker 0, and a way to each other worker."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle

from shardpoint.protocol.worker import DataPlan, HaltedError
from shardpoint_workers.ray_data import execution

_WAITING = 3  # pieces for one worker, after which worker 0 waits for it
_LONGEST_PAUSE_SECONDS = 0.05


class Feed:
    """Pieces wait on worker 0 until their worker asks. No such call waits, as they could take all its threads."""

    def __init__(self, workers: Callable[[], Sequence[ActorHandle]]) -> None:
        self._workers, self._names = workers, itertools.count()
        self._pieces = defaultdict[tuple[object, int], deque[object]](deque)  # by line and rank
        self._closed, self._changed = set[tuple[object, int]](), threading.Condition()
        self._has_ended = False

    def end(self) -> None:
        """Frees the threads that wait for other workers, as the attempt is over."""
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def plan_of(self, dataset: object) -> DataPlan:
        return execution.plan_of(dataset)

    def blocks(self, dataset: object, passes: int) -> Iterator[Any]:
        return execution.blocks(dataset, passes)

    def joined(self, blocks: list[Any]) -> Any:
        return execution.joined(blocks)

    def new_name(self) -> int:
        return next(self._names)

    def hand_out(self, line: object, rank: int, piece: object) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._pieces.get((line, rank), ())) < _WAITING or self._has_ended)
            if self._has_ended:
                raise HaltedError
            if (line, rank) not in self._closed:
                self._pieces[line, rank].append(piece)

    def answer(self, line: object, rank: int, is_closing: bool) -> list[object]:
        with self._changed:
            self._closed |= {(line, rank)} if is_closing else set()
            self._changed.notify_all()
            pieces = list(self._pieces.pop((line, rank), ()))
        return [] if is_closing else pieces

    def received(self, line: object, rank: int) -> Iterator[Any]:
        first, pause = self._workers()[0], 0.0
        try:
            while not self._has_ended:
                time.sleep(pause)
                pause = min(2 * pause + 0.001, _LONGEST_PAUSE_SECONDS)
                with contextlib.suppress(ray.exceptions.RayActorError):  # the coordinator then ends the attempt
                    for piece in ray.get(first.rows.remote(line, rank, False)):
                        pause = 0.0
                        yield piece
            raise HaltedError
        finally:
            if not self._has_ended:  # or it would close a line of the next attempt
                first.rows.remote(line, rank, True)
