"""Where the time of a worker's step goes. All workers end a step together, so its length does not show a slow one."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

import tensorflow as tf

from shardpoint.adapters import cluster
from shardpoint.adapters.patches import Function, Patch

T = TypeVar("T")


class StepClock:
    """A worker's own time is what lies outside the traced functions that have a collective."""

    def __init__(self) -> None:
        self._own = self._input = 0.0
        self._since: float | None = None  # None while it may be waiting for the others
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def installed(self, strategy: tf.distribute.Strategy) -> Iterator[None]:
        def call(stock: Function, *args: object, **kwargs: object) -> object:
            result = stock(*args, **kwargs)
            if self._since is None and threading.get_ident() == self._thread:
                self._since = time.perf_counter()
            return result

        with cluster.before_each_collective(strategy, self._meet), Patch.FUNCTION_CALL.around(call):
            yield

    def _meet(self) -> None:
        since, self._since = self._since, None
        self._own += 0.0 if since is None else time.perf_counter() - since

    def reading(self, batches: Iterator[T]) -> Iterator[T]:
        began = time.perf_counter()
        for batch in batches:
            now = time.perf_counter()
            self._input, self._since = self._input + now - began, self._since or now
            yield batch
            began = time.perf_counter()

    def begin_step(self) -> None:
        self._own, self._input, self._since = 0.0, 0.0, time.perf_counter()

    def end_step(self) -> tuple[float, float]:
        """Gives the worker's own seconds, and those that it waited for input."""
        self._meet()
        return self._own, self._input
