"""Calling the program's `map` on the examples of a batch, on several cores where that is safe and faster."""

import contextlib
import copy
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.data.source import Transform
from shardpoint.format.dtypes import Nest
from shardpoint.objects.randomness import python_state

_WORTH_THREADS_SECONDS = 200e-6  # for one example
_TRIALS = 5
_GAIN = 0.9  # the most time that threads may take, as a share of what one does


class Mapper:
    """A slow `map` gets threads once a batch has come out the same, and sooner, with them.

    It loses them when it uses a global random stream, as by `np.random.seed(seed)`, since they would take turns in it.
    """

    def __init__(self, transform: Transform, cores: int) -> None:
        self._transform, self._cores = transform, cores
        self._pool: ThreadPoolExecutor | None = None
        self._trials = _TRIALS * (cores > 1)  # batches that are left in which to try threads
        self._is_slow = False  # on the last batch

    def __call__(self, examples: Sequence[Nest], seeds: Sequence[int]) -> list[Nest]:
        streams = python_state() if self._pool or self._trials else None
        if self._pool:
            mapped = self._in_threads(self._pool, examples, seeds)
            if mapped is not None and python_state() == streams:
                return mapped
            self._pool = None
        copies = None
        if self._trials and self._is_slow:
            with contextlib.suppress(Exception):
                copies = _copied(examples)
        began, mapped = time.perf_counter(), list(map(self._transform, examples, seeds))
        seconds = time.perf_counter() - began
        self._is_slow = seconds > _WORTH_THREADS_SECONDS * len(examples)
        self._trials = self._trials - 1 if self._trials and python_state() == streams else 0
        if self._trials and self._is_slow and copies:
            self._try_threads(copies, seeds, mapped, seconds)
        return mapped

    def _try_threads(
        self, examples: Sequence[Nest], seeds: Sequence[int], expected: list[Nest], seconds: float
    ) -> None:
        pool, began = ThreadPoolExecutor(self._cores, "shardpoint-map"), time.perf_counter()
        mapped = self._in_threads(pool, examples, seeds)
        is_faster = time.perf_counter() - began < _GAIN * seconds
        if mapped is None or not all(map(_are_equal, tf.nest.flatten(mapped), tf.nest.flatten(expected))):
            self._trials = 0
        elif is_faster:
            self._pool, self._trials = pool, 0

    def _in_threads(
        self, pool: ThreadPoolExecutor, examples: Sequence[Nest], seeds: Sequence[int]
    ) -> list[Nest] | None:
        """Gives None if it fails. One thread then does the work again, and raises if the fault is the function's."""

        def some(first: int) -> list[Nest]:
            with tf.device(private.HOST):
                return list(map(self._transform, _copied(examples[first :: self._cores]), seeds[first :: self._cores]))

        parts, mapped = [pool.submit(some, first) for first in range(self._cores)], list(examples)
        if [part for part in parts if part.exception()]:
            return None
        for first, part in enumerate(parts):
            mapped[first :: self._cores] = part.result()
        return mapped


def _copied(examples: Sequence[Nest]) -> list[Nest]:
    """A function may change its example in place, and may be called on it again."""
    return copy.deepcopy(list(examples))


def _are_equal(one: Nest, other: Nest) -> bool:
    return np.array_equal(one, other) or np.asarray(one).tobytes() == np.asarray(other).tobytes()
