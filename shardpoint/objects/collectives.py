"""Adding up host arrays over the workers. Every worker must make the same calls, from its training thread."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.format.dtypes import Array
from shardpoint.objects.rank import Rank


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
