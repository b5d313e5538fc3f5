"""An embedding table whose rows are spread over the workers."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import assign
from shardpoint.errors import UsageError
from shardpoint.format.placement import Sharded
from shardpoint.group.collectives import all_gather, all_sum
from shardpoint.group.rank import Rank
from shardpoint.objects.resources import Shard, mark
from shardpoint.objects.tensors import RestoreBuffer
from shardpoint.split.layouts import WHOLE, Layout, Split
from shardpoint.split.tracing import Alone, Deferred
from shardpoint.updates.optimizers import is_minimizing

_BLOCK_ROWS = 4096  # drawn from one seed, so that first values do not depend on who owns them
_tables_made: weakref.WeakKeyDictionary[object, Iterator[int]] = weakref.WeakKeyDictionary()


class RunLike(Protocol):
    seed: int
    strategy: tf.distribute.Strategy

    def _own_part(self) -> Rank: ...


@keras.saving.register_keras_serializable("shardpoint")
class ShardedEmbedding(keras.layers.Layer):  # type: ignore[misc]
    """Works as an embedding layer whose rows, and their slots, are spread over the workers.

    Every worker must call it together, and `run.minimize` or `run.fit` trains it. Its weight, `table`, has only this
    worker's rows, padded to one size on all workers. Checkpoints, exports, Keras's files and `get_weights` have the
    whole table.

    Args:
        run: The run, or None for a whole table outside a run.
        rows: The number of ids.
        width: The length of each vector.
        **kwargs: As for any Keras layer.
    """

    def __init__(self, run: RunLike | None, rows: int, width: int, **kwargs: object) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if rows < 1 or width < 1:
            raise UsageError(f"a table needs at least one row and one column, not {rows} by {width}")
        self.rows, self.width, self._is_in_run = rows, width, run is not None
        if run is None:
            self.table = self.add_weight((rows, width), "random_uniform", name="table", autocast=False)
        else:
            self._spread(run)
        self.built = True

    def get_config(self) -> dict[str, object]:
        """A model that is loaded from a file has the whole table, and needs no run."""
        general = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        return {"run": None, "rows": self.rows, "width": self.width, **general}

    def _spread(self, run: RunLike) -> None:
        rank = run._own_part()
        self._strategy, self._is_alone = run.strategy, rank.layout.workers == 1
        placement = Sharded((self.rows, self.width), 0, rank.layout.workers)
        self._first, self._count = (part[0] for part in placement.box(rank.number))
        # To the strategy it is a mirrored variable, padded to one size on all workers, so that any optimizer can
        # make slots for it. Each worker then fills it with its own rows.
        padded, number = placement.box(0).shape, next(_tables_made.setdefault(run, itertools.count()))
        with run.strategy.scope(), self._open_name_scope(), private.without_broadcast(run.strategy):
            self.table = self.add_weight(shape=padded, initializer="zeros", name="table", autocast=False)
        mark(self.table, Shard(placement, placement.box(rank.number), is_table=True, name=f"table {number}"))
        self._initialize(padded, run.seed, number)

    def _initialize(self, padded: tuple[int, ...], seed: int, number: int) -> None:
        values = RestoreBuffer.allocate(self.table.dtype, padded)
        values.array[self._count :] = 0
        for block in range(self._first // _BLOCK_ROWS, -(-(self._first + self._count) // _BLOCK_ROWS)):
            drawn = np.random.default_rng([seed, number, block]).uniform(-0.05, 0.05, (_BLOCK_ROWS, self.width))
            offset = block * _BLOCK_ROWS - self._first
            start, stop = max(offset, 0), min(offset + _BLOCK_ROWS, self._count)
            values.array[start:stop] = drawn[start - offset : stop - offset]
        assign(private.components(keras_objects.backend_variable(self.table)), values.finished())

    def compute_output_spec(self, ids: tf.Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((*ids.shape, self.width), self.compute_dtype)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(ids, tf.int64)
        if not self._is_in_run or self._is_whole():
            found = tf.gather(self.table.value, ids)
        elif Alone.current:
            found = self._look_up(ids, functools.partial(self._defer, Alone.current))
        elif self._is_alone or (tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()):
            found = self._look_up(ids)
        else:
            found = self._strategy.experimental_local_results(self._strategy.run(self._look_up, args=(ids,)))[0]
        return tf.cast(found, self.compute_dtype)

    def _is_whole(self) -> bool:
        """An export, or a call of Keras's on one worker alone, swaps the table for a plain variable with all rows."""
        held = keras_objects.backend_variable(self.table)
        return not isinstance(held, private.DistributedVariable) and private.strategy_of(held) is None

    def _defer(self, alone: Alone, ids: tf.Tensor) -> tf.Tensor:
        """In a step for the whole batch, each replica asks for the ids that it has."""
        if not alone.can_defer:
            raise UsageError(
                f"the workers must meet to look up {self.name}, which they cannot inside a tf.cond, a tf.while_loop "
                "or a nested tf.function"
            )

        def layouts(given: list[Layout]) -> tuple[list[Layout], list[Layout]]:
            own = given[1] if isinstance(given[1], Split) else WHOLE
            return [WHOLE, own, WHOLE], [own]

        row = tf.zeros((1, self.width), self.table.dtype)
        stand_in = None if tf.executing_eagerly() else tf.gather(row, ids, axis=0)
        return alone.defer(Deferred(layouts, lambda own, _: [self._exchange(own[1])]), [row, ids, 0], stand_in)

    def _look_up(self, ids: tf.Tensor, exchange: Callable[[tf.Tensor], tf.Tensor] | None = None) -> tf.Tensor:
        flat = tf.reshape(ids, [-1])
        found = tf.stop_gradient((exchange or self._exchange)(flat))
        return tf.reshape(self._with_gradient(found, flat), tf.concat([tf.shape(ids), [self.width]], 0))

    def _exchange(self, ids: tf.Tensor) -> tf.Tensor:
        """Every replica learns all ids, one replica of each worker answers for its rows, and the answers are summed."""
        message = f"{self.name} has {self.rows} rows, and was given an id outside them"
        tf.debugging.Assert(tf.reduce_all((ids >= 0) & (ids < self.rows)), [message])
        context, table = tf.distribute.get_replica_context(), self.table.value
        if self._is_alone:
            return tf.gather(table, ids)
        if private.is_compiled():
            raise UsageError(f"XLA cannot gather the workers' ids for {self.name}, so leave out jit_compile")
        replica = context.replica_id_in_sync_group
        counts = all_gather(tf.shape(ids, tf.int64))
        local = all_gather(ids) - self._first
        answers = (local >= 0) & (local < self._count) & (replica % len(self._strategy.extended.worker_devices) == 0)
        found = tf.where(answers[:, None], tf.gather(table, tf.where(answers, local, 0)), 0)
        start = tf.reduce_sum(counts[:replica])
        return all_sum([found])[0][start : start + tf.size(ids, tf.int64)]

    def _with_gradient(self, found: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """The table's gradient goes by the ids of the whole table. run.minimize brings each row to its owner."""

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def attach(table: tf.Tensor) -> object:
            def gradient(upstream: tf.Tensor) -> tf.IndexedSlices:
                if not is_minimizing():
                    raise UsageError(
                        f"{self.name} is spread over the workers, so only run.minimize or run.fit can train it"
                    )
                shape = tf.constant([self.rows, self.width], tf.int64)
                return tf.IndexedSlices(tf.convert_to_tensor(upstream), ids, shape)

            return tf.identity(found), gradient

        return attach(self.table.value)
