"""Every collective that Shardpoint runs. All workers must make the same calls, from their training threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.format.dtypes import Array
from shardpoint.objects.rank import Rank

T = TypeVar("T")

GPU_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)  # TensorFlow refuses to all-reduce others on a GPU


def _carried(value: Any) -> Any:
    """In a dtype that a GPU's collectives take, and that holds it exactly."""
    if value.dtype in GPU_DTYPES:
        return tf.identity(value)  # one tensor that several replicas give would count once
    if value.dtype.is_complex:
        return tf.stack([tf.math.real(value), tf.math.imag(value)], -1)
    return tf.cast(value, tf.float32 if value.dtype.is_floating else tf.int64)


def _as(dtype: Any, value: Any) -> Any:
    return tf.complex(value[..., 0], value[..., 1]) if dtype.is_complex else tf.cast(value, dtype)


def all_sum(values: Sequence[Any]) -> list[Any]:
    """In a replica: the sum of each tensor over all replicas. None stays None."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return list(values)
    present = [_carried(value) for value in values if value is not None]
    sums = iter(context.all_reduce(tf.distribute.ReduceOp.SUM, present))
    return [None if value is None else _as(value.dtype, next(sums)) for value in values]


def all_gather(value: Any) -> Any:
    """In a replica: the rows of all replicas, in their order."""
    context = tf.distribute.get_replica_context()
    return _as(value.dtype, context.all_gather(_carried(value), axis=0))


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
            is_first = not context.replica_id_in_sync_group % devices
            return _carried(tf.constant(array) if is_first else tf.zeros(array.shape, array.dtype))

        shares = strategy.experimental_distribute_values_from_function(share)
        total = strategy.reduce(tf.distribute.ReduceOp.SUM, shares, axis=None)
        return private.host_view(_as(tf.as_dtype(array.dtype), total))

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
