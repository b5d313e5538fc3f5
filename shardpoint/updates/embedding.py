"""An embedding table whose rows are spread over the workers."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Literal, Protocol

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import assign
from shardpoint.errors import UsageError
from shardpoint.format.graph import KERAS_TABLE
from shardpoint.format.placement import Sharded
from shardpoint.group.post import Post
from shardpoint.group.rank import Rank
from shardpoint.objects.resources import Shard, mark
from shardpoint.objects.tensors import RestoreBuffer
from shardpoint.split.layouts import WHOLE, Layout, Split
from shardpoint.split.tracing import Alone, Deferred
from shardpoint.updates import first_values
from shardpoint.updates.optimizers import is_minimizing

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
        initializer: A constant, uniform, normal, Glorot, He or LeCun one. In a run, the first values follow from the
            seed, whatever the number of workers.
        mask_zero: Whether id 0 is padding, as in Keras's Embedding. A bag leaves it out.
        combiner: With "sum" or "mean", the last axis of the ids is a bag, which gives one vector. An empty bag gives
            zeros. The ids may be dense, ragged or sparse.
        **kwargs: As for any Keras layer.
    """

    def __init__(
        self,
        run: RunLike | None,
        rows: int,
        width: int,
        *,
        initializer: str | keras.Initializer = "random_uniform",
        mask_zero: bool = False,
        combiner: Literal["sum", "mean"] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if rows < 1 or width < 1:
            raise UsageError(f"a table needs at least one row and one column, not {rows} by {width}")
        if combiner not in (None, "sum", "mean"):
            raise UsageError(f'combiner is "sum", "mean" or None, not {combiner!r}')
        self.rows, self.width, self._is_in_run = int(rows), int(width), run is not None
        self.initializer, self.mask_zero, self.combiner = keras.initializers.get(initializer), mask_zero, combiner
        self.supports_masking = mask_zero or bool(combiner)
        with self._open_name_scope():
            if run is None:
                self.table = self.add_weight((self.rows, self.width), self.initializer, name="table", autocast=False)
            else:
                self._spread(run)
        self.built = True

    @property
    def embeddings(self) -> keras.Variable:
        """Gives `table`, by the name that Keras's Embedding has for it."""
        return self.table

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, object]:
        """With a second name for the table, any checkpoint fits both this layer and Keras's Embedding."""
        return {**super()._trackable_children(*args, **kwargs), KERAS_TABLE: self.table}

    def get_config(self) -> dict[str, object]:
        """A model that is loaded from a file has the whole table, and needs no run."""
        general = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        own = {"initializer": keras.initializers.serialize(self.initializer), "mask_zero": self.mask_zero}
        return {"run": None, "rows": self.rows, "width": self.width, "combiner": self.combiner, **own, **general}

    def _spread(self, run: RunLike) -> None:
        rank = run._own_part()
        self._strategy, self._is_alone = run.strategy, rank.layout.workers == 1
        placement = Sharded((self.rows, self.width), 0, rank.layout.workers)
        # To the strategy it is a mirrored variable, padded to one size on all workers, so that any optimizer can
        # make slots for it. Each worker fills it with its own rows.
        box, padded = placement.box(rank.number), placement.box(0).shape
        number = next(_tables_made.setdefault(run, itertools.count()))
        with keras_objects.born_at_once():
            values = RestoreBuffer.allocate(self.variable_dtype, padded)
            values.array[box.shape[0] :] = 0
            first_values.fill(values.array[: box.shape[0]], box, placement.shape, self.initializer, [run.seed, number])
            scope = contextlib.nullcontext() if tf.distribute.has_strategy() else run.strategy.scope()
            with scope, private.without_broadcast(run.strategy):
                self.table = self.add_weight(padded, "zeros", name="table", autocast=False)
            assign(private.components(keras_objects.backend_variable(self.table)), values.finished())
        mark(self.table, Shard(placement, box, is_table=True, name=f"table {number}"))

    def compute_mask(self, ids: tf.Tensor, mask: object = None) -> tf.Tensor:
        return keras.ops.not_equal(ids, 0) if self.mask_zero and not self.combiner else None

    def compute_output_spec(self, ids: tf.Tensor) -> keras.KerasTensor:
        shape = ids.shape[:-1] if self.combiner else ids.shape
        is_ragged = getattr(ids, "ragged", False) and None in shape[1:]
        return keras.KerasTensor((*shape, self.width), self.compute_dtype, ragged=is_ragged)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        if isinstance(ids, tf.SparseTensor):
            return self._of_sparse(ids)
        ids = tf.cast(ids, tf.int64)
        is_ragged = isinstance(ids, tf.RaggedTensor)
        found = ids.with_flat_values(self._vectors(ids.flat_values)) if is_ragged else self._vectors(ids)
        if self.combiner:
            counts = tf.cast(tf.not_equal(ids, 0) if self.mask_zero else tf.ones_like(ids), found.dtype)[..., None]
            found = tf.reduce_sum(found * counts if self.mask_zero else found, -2)
            if self.combiner == "mean":
                found /= tf.maximum(tf.reduce_sum(counts, -2), 1)
        return tf.cast(found, self.compute_dtype)

    def _of_sparse(self, ids: tf.SparseTensor) -> tf.Tensor:
        """Its last axis counts as ragged."""
        leading = ids.dense_shape[:-1]
        flat = ids if ids.shape.rank == 2 else tf.sparse.reshape(ids, [tf.reduce_prod(leading), ids.dense_shape[-1]])
        found = self.call(tf.RaggedTensor.from_value_rowids(flat.values, flat.indices[:, 0], flat.dense_shape[0]))
        if self.combiner and ids.shape.rank != 2:
            return tf.reshape(found, tf.concat([leading, [self.width]], 0))
        for axis in range((ids.shape.rank or 2) - 2, 0, -1):
            found = tf.RaggedTensor.from_uniform_row_length(found, leading[axis], tf.reduce_prod(leading[:axis]))
        return found

    def _vectors(self, ids: tf.Tensor) -> tf.Tensor:
        if not self._is_in_run or self._is_whole():
            return tf.gather(self.table.value, ids)
        if Alone.current:
            return self._look_up(ids, functools.partial(self._defer, Alone.current))
        if self._is_alone or (tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()):
            return self._look_up(ids)
        return self._strategy.experimental_local_results(self._strategy.run(self._look_up, args=(ids,)))[0]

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
        """Sends each id once, to the same device of the worker that has its row, which replies with the vector."""
        message = f"{self.name} has {self.rows} rows, and was given an id outside them"
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all((ids >= 0) & (ids < self.rows)), [message])]):
            ids, table = tf.identity(ids), self.table.value
        if self._is_alone:
            return tf.gather(table, ids)
        if private.is_compiled():
            raise UsageError(f"XLA cannot gather the workers' ids for {self.name}, so leave out jit_compile")
        once, places = tf.unique(ids)
        devices, each = len(self._strategy.extended.worker_devices), self.table.shape[0]
        post = Post(once // each * devices + private.local_replica())
        return tf.gather(post.reply(tf.gather(table, tf.maximum(post.send_ids(once % each), 0))), places)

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

        table = private.own_component(self.table.value) if tf.distribute.has_strategy() else self.table.value
        private.note_access(self.table.value)
        return attach(table.handle)  # Its value would be a copy of all of it.
