"""The workers of a strategy that a script has made itself, which agree on saves and restores with no coordinator."""

import functools
import itertools
import logging
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar, cast

import numpy as np
import tensorflow as tf

from shardpoint.adapters import cluster
from shardpoint.errors import PeerError, ShardpointError, plain
from shardpoint.format.dtypes import Array
from shardpoint.group.gathering import gather_by_sum

logger = logging.getLogger("shardpoint")

T = TypeVar("T")

_REMINDER_SECONDS = 120.0
_channels = itertools.count(1)


class Team:
    """Every worker must make the same calls in the same order. Without a strategy, there is one worker.

    The training threads share channel 0, and each Checkpointer's saves have one to themselves.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None, channel: int = 0) -> None:
        self._strategy, self._channel = strategy, channel
        self.rank, self.workers = cluster.place_in(strategy) if strategy else (0, 1)

    def for_background(self) -> "Team":
        return Team(self._strategy, next(_channels))

    def _sum(self, words: Array) -> Array:
        """Sizes are powers of two, since TensorFlow keeps a record of each that it has seen."""
        padded = np.zeros(1 << (len(words) - 1).bit_length(), np.int64)
        padded[: len(words)] = words
        try:
            return cluster.sum_on_hosts(self._strategy, padded, self._channel, len(padded))[: len(words)]
        except tf.errors.OpError as error:
            raise PeerError(f"another worker has died or is out of reach: {error.message.splitlines()[0]}") from error

    def any(self, *wishes: bool) -> Sequence[bool]:
        """Tells of each wish whether any worker has it."""
        return wishes if self.workers == 1 else [bool(count) for count in self._sum(np.array(wishes, np.int64))]

    def _gather(self, value: object) -> list[object]:
        data, sizes = pickle.dumps(value), np.zeros(self.workers, np.int64)
        sizes[self.rank] = len(data)
        return [pickle.loads(one) for one in gather_by_sum(data, self.rank, self._sum(sizes), self._sum)]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Gives every worker's result. If one fails, all raise, so that none is left waiting."""
        if self.workers == 1:
            return [work()]
        try:
            own: object = work()
        except Exception as error:
            self.fail(error)
        results = self._gather(own)
        for rank, result in enumerate(results):
            if isinstance(result, ShardpointError):
                raise result.reworded(f"worker {rank}: {result}")
        return cast(list[T], results)

    def fail(self, error: Exception) -> NoReturn:
        """Stands for a call of `each` or `first` whose work has failed."""
        if self.workers > 1 and not isinstance(error, PeerError):
            self._gather(plain(error))
        raise error

    def first(self, work: Callable[[], T]) -> T:
        """Only worker 0 does the work. All get its result."""
        return cast(T, self.each(lambda: None if self.rank else work())[0])

    def meet(self, value: T) -> list[T]:
        """Gives every worker's value. A script that calls this on its chief alone is told why it stands still."""
        text = "this worker waits for the others. Every worker must call a Checkpointer's save and restore"
        reminder = threading.Timer(_REMINDER_SECONDS, functools.partial(logger.warning, text))
        reminder.start()
        try:
            return self.each(lambda: value)
        finally:
            reminder.cancel()
