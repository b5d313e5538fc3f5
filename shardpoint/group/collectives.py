"""The collectives that run inside the replicas. All workers must make the same calls."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.patches import Scope
from shardpoint.errors import UsageError
from shardpoint.format.placement import Sharded
from shardpoint.plan.weights import in_groups

T = TypeVar("T")
Keep = Callable[[int, tf.Tensor], tf.Tensor]  # from the place of a tensor and its sum to what is kept of that

GPU_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)  # TensorFlow refuses to all-reduce others on a GPU
_SUMMED_TOGETHER_BYTES = 25 << 20
_GATHERED_TOGETHER_BYTES = 4 << 20
_AT_ONCE = 2


def to_carried(value: tf.Tensor) -> tf.Tensor:
    """Converts a value to a dtype that a GPU's collectives take, and that holds it exactly."""
    if value.dtype in GPU_DTYPES:
        return tf.identity(value)  # one tensor that several replicas give would count once
    if value.dtype.is_complex:
        return tf.stack([tf.math.real(value), tf.math.imag(value)], -1)
    return tf.cast(value, tf.float32 if value.dtype.is_floating else tf.int64)


def from_carried(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.complex(value[..., 0], value[..., 1]) if dtype.is_complex else tf.cast(value, dtype)


def as_it_is(place: int, total: tf.Tensor) -> tf.Tensor:
    return total


def all_sum(values: Sequence[tf.Tensor], keep: Keep = as_it_is) -> list[tf.Tensor]:
    """Gives the sum of each tensor over all replicas, or what `keep` makes of it. None stays None.

    The last go first, since a backward pass has those first.
    """
    context, sums = tf.distribute.get_replica_context(), list(values)
    sizes = {number: _bytes(value) for number, value in enumerate(values) if value is not None}
    if context.num_replicas_in_sync == 1:
        return [keep(number, value) if number in sizes else None for number, value in enumerate(values)]
    turns = _Turns()
    dtypes = dict.fromkeys(values[number].dtype for number in sizes)  # TensorFlow joins those of a call into one tensor
    of_each = ({number: size for number, size in sizes.items() if values[number].dtype == one} for one in dtypes)
    for numbers in [group for some in of_each for group in reversed(in_groups(some, _SUMMED_TOGETHER_BYTES))]:
        with turns.next():
            carried = [to_carried(values[number]) for number in numbers]
        for number, total in zip(numbers, context.all_reduce(tf.distribute.ReduceOp.SUM, carried), strict=True):
            sums[number] = keep(number, from_carried(total, values[number].dtype))
        turns.end([sums[number] for number in numbers])
    return sums


def _bytes(value: tf.Tensor) -> int:
    """Gives 0 where the size is not known before the step runs."""
    return 0 if isinstance(value, tf.IndexedSlices) else int((value.shape.num_elements() or 0) * value.dtype.size)


class _Turns:
    """Lets only a few collectives of a traced step run at once, since each takes several times its size in memory."""

    def __init__(self) -> None:
        self._ends: list[list[tf.Tensor]] = []

    def next(self) -> Scope:
        scope: Scope = tf.control_dependencies(self._ends[-_AT_ONCE] if len(self._ends) >= _AT_ONCE else [])
        return scope

    def end(self, results: Iterable[tf.Tensor]) -> None:
        self._ends.append([result for result in results if result is not None])


def all_gather(value: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Gives the rows of all replicas, in their order."""
    context = tf.distribute.get_replica_context()
    return from_carried(context.all_gather(to_carried(value), axis=axis), value.dtype)


def outside_scope(work: Callable[[], T]) -> T:
    """Does the work as if the program had entered no strategy's scope. A scope holds for one thread."""
    if not tf.distribute.has_strategy():
        return work()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def local_sum(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Gives the sum of each dense tensor over the replicas of this worker."""
    strategy = tf.distribute.get_strategy()
    if len(strategy.extended.worker_devices) == 1 or not values:
        return list(values)
    if not private.spans_workers(strategy):
        return all_sum(values)
    if private.is_compiled():
        raise UsageError(
            "XLA cannot sum a sharded variable's gradient over the devices of one worker. Leave out jit_compile, or "
            "give each worker one device"
        )

    def add(strategy: tf.distribute.Strategy, values: list[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.add_n(list(of_one)) for of_one in zip(*strategy.experimental_local_results(values), strict=True)]

    sums = tf.distribute.get_replica_context().merge_call(add, args=([tf.identity(one) for one in values],))
    return [tf.identity(one) for one in sums]


def gather_boxes(
    boxes: Sequence[tf.Tensor], placements: Sequence[Sharded], take: Callable[[int, tf.Tensor], tf.Tensor]
) -> None:
    """Takes this worker's box of each tensor, and hands the whole to `take`, with its position.

    Small ones travel together.
    """
    if private.is_compiled():  # XLA has no collective but the sum
        for number, whole in enumerate(all_sum(list(map(_among_zeros, boxes, placements)))):
            take(number, whole)
        return
    turns = _Turns()
    for dtype in dict.fromkeys(box.dtype for box in boxes):
        sizes = {n: math.prod(one.shape) * dtype.size for n, one in enumerate(placements) if boxes[n].dtype == dtype}
        for numbers in in_groups(sizes, _GATHERED_TOGETHER_BYTES):
            with turns.next():
                own = [tf.identity(boxes[number]) for number in numbers]
            wholes = _gather_together(own, [placements[number] for number in numbers])
            turns.end(map(take, numbers, wholes))


def _among_zeros(box: tf.Tensor, placement: Sharded) -> tf.Tensor:
    """Gives a whole tensor that is zero outside this worker's box, and all zero on its further devices."""
    context = tf.distribute.get_replica_context()
    replica = int(tf.get_static_value(context.replica_id_in_sync_group))
    rank, device = divmod(replica, context.num_replicas_in_sync // placement.workers)
    margins = [
        (start, whole - start - n) for start, n, whole in zip(*placement.box(rank), placement.shape, strict=True)
    ]
    return tf.zeros(placement.shape, box.dtype) if device else tf.pad(box, margins)


def _gather_together(boxes: list[tf.Tensor], placements: list[Sharded]) -> list[tf.Tensor]:
    flat, workers = tf.concat([tf.reshape(box, [-1]) for box in boxes], 0), placements[0].workers
    shapes = [one.box(rank).shape for rank in range(workers) for one in placements]
    sizes = [sum(one.box(rank).size for one in placements) for rank in range(workers)]
    if tf.executing_eagerly() or tf.distribute.get_replica_context().num_replicas_in_sync > workers:
        gathered = all_gather(flat[:0] if private.local_replica() else flat)  # a worker's first replica sends all
    else:
        padded = flat if flat.shape[0] == sizes[0] else tf.pad(flat, [[0, sizes[0] - flat.shape[0]]])
        gathered = from_carried(private.gather_equal_rows(to_carried(padded)), flat.dtype)
        if sizes[-1] < sizes[0]:
            gathered = tf.concat([gathered[rank * sizes[0] :][:size] for rank, size in enumerate(sizes)], 0)
    if len(boxes) == 1 and placements[0].axis == 0:
        return [tf.reshape(gathered, placements[0].shape)]
    parts = list(map(tf.reshape, tf.split(gathered, list(map(math.prod, shapes))), shapes))
    return [tf.concat(parts[number :: len(boxes)], one.axis) for number, one in enumerate(placements)]
