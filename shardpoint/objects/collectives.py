"""Adding up host arrays over the workers. Every worker must make the same calls, from its training thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.format.dtypes import Array
from shardpoint.objects.rank import Rank

T = TypeVar("T")


def outside_scope(work: Callable[[], T]) -> T:
    """Does the work as if the program had entered no strategy's scope. A scope holds for one thread."""
    if not tf.distribute.has_strategy():
        return work()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def adder(strategy: Any) -> Callable[[Array], Array]:
    """Sums an array over the workers."""
    devices = len(strategy.extended.worker_devices)

    def add_up(array: Array) -> Array:
        def share(context: Any) -> Any:
            return (
                tf.zeros(array.shape, array.dtype) if context.replica_id_in_sync_group % devices else tf.constant(array)
            )

        shares = strategy.experimental_distribute_values_from_function(share)
        return private.host_view(strategy.reduce(tf.distribute.ReduceOp.SUM, shares, axis=None))

    return add_up


def gatherer(strategy: Any, rank: Rank) -> Callable[[Sequence[int]], Array]:
    """Takes a few whole numbers from each worker, and gives all of them, with one row for each worker."""
    add_up = adder(strategy)

    def gather(numbers: Sequence[int]) -> Array:
        rows = np.zeros((rank.layout.workers, len(numbers)), np.int64)
        rows[rank.number] = numbers
        return add_up(rows) if rank.layout.workers > 1 else rows

    return gather


def totals(strategy: Any, rank: Rank, arrays: Sequence[Any]) -> list[Array]:
    """The sum of each array over the workers, in float64 and from one collective."""
    flat = np.concatenate([np.zeros(0), *(np.asarray(array, np.float64).ravel() for array in arrays)])
    flat = adder(strategy)(flat) if rank.layout.workers > 1 and flat.size else flat
    parts = np.split(flat, np.cumsum([np.size(array) for array in arrays], dtype=np.int64))
    return [part.reshape(np.shape(array)) for part, array in zip(parts, arrays, strict=False)]
