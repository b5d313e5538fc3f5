"""What ties a worker to its rank, to the number of workers, or to the peers that it started with."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import tensorflow as tf

from shardpoint.errors import ShardpointError
from shardpoint.group.rank import Rank
from shardpoint.protocol.messages import Standing

EARLY_MEETING = "the workers exchange values before their loop"


def _raise(reason: str) -> NoReturn:
    raise ShardpointError(reason)


class Ties:
    """A program may have built anything on what it learned before its loop, so that must stay true.

    Within the loop it asks again each time, and may be given other answers.

    Attributes:
        has_looped: Whether the first loop has begun.
        is_in_traces: Whether the program has asked for its rank or the number of workers while it was being traced.
        has_own_numbers: Whether it has drawn from run.rng, and so may go another way on other workers.
        on_meeting: It is called before the program itself waits for other workers, ahead of its loop.
        give_up: It has all workers restarted, for a reason.
    """

    def __init__(self) -> None:
        self.has_looped = self.is_in_traces = self.has_own_numbers = False
        self.on_meeting: Callable[[], object] = lambda: None
        self.give_up: Callable[[str], NoReturn] = _raise
        self._to_rank = self._to_count = self._starts_together = self._is_ours = False
        self.obstacle = ""

    @property
    def is_setting_up(self) -> bool:
        """Tells whether the program's own code is running, ahead of its loop."""
        return not (self.has_looped or self._is_ours)

    @contextlib.contextmanager
    def running(self, is_ours: bool) -> Iterator[None]:
        """Says whose code the block is. Ours is done again by the survivors, when a newcomer does it."""
        before, self._is_ours = self._is_ours, is_ours
        try:
            yield
        finally:
            self._is_ours = before

    def learn(self, rank: bool = False, count: bool = False) -> None:
        self.is_in_traces |= bool(tf.inside_function())
        if not self.has_looped:
            self._to_rank, self._to_count = self._to_rank or rank, self._to_count or count

    def hold_part(self) -> None:
        """Notes that the worker has its own part of some state or data, whenever that was made."""
        self._to_rank = self._to_count = True

    def prevent(self, obstacle: str, starts_together: bool = False) -> None:
        """Notes why no worker can go on in place."""
        self.obstacle = self.obstacle or obstacle
        self._starts_together |= starts_together

    def meet(self) -> None:
        """Notes that this worker is about to wait for the others."""
        if self.is_setting_up:
            self.prevent(EARLY_MEETING, starts_together=True)
            self.on_meeting()

    def standing(self, rank: Rank, obstacle: str = "") -> Standing:
        number, workers = rank.number if self._to_rank else None, rank.layout.workers if self._to_count else None
        return Standing(self.obstacle or obstacle, number, workers, self._starts_together)
