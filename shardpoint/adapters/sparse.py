"""Adding up the repeated rows of a sparse gradient in one order, so that all replicas get the same bits.

A GPU adds them with atomics, in no fixed order, both when it scatters and when it makes a gradient dense. They cannot
be merged beforehand: Keras squares each row by itself, and the result must be that of `model.fit`.
"""

import keras
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.adapters.private import Gradient


def merged(gradient: Gradient) -> Gradient:
    """Gives a sparse gradient with each row once. A dense gradient, or None, stays as it is."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    values, (ids, places) = gradient.values, tf.unique(gradient.indices)
    if private.is_compiled():  # XLA has no other kernel
        sums = tf.math.unsorted_segment_sum(values, places, tf.size(ids))
    else:  # this is the one sum by segment whose GPU kernel never uses atomics
        order = tf.argsort(places, stable=True)
        sums = tf.sparse.segment_sum(values, order, tf.gather(places, order), num_segments=tf.size(ids))
    return tf.IndexedSlices(tf.ensure_shape(sums, [None, *values.shape[1:]]), ids, gradient.dense_shape)


def densifying_in_order() -> Scope:
    def add_up(
        stock: Function, data: tf.Tensor, segment_ids: tf.Tensor, num_segments: int, name: str | None = None
    ) -> tf.Tensor:
        if not (tf.is_tensor(segment_ids) and segment_ids.shape.rank == 1 and data.dtype.is_floating):
            return stock(data, segment_ids, num_segments, name)
        once = merged(tf.IndexedSlices(data, segment_ids))
        return stock(once.values, once.indices, num_segments, name)

    return Patch.DENSIFY.around(add_up)


def scattering_in_order(optimizer: keras.Optimizer) -> Scope:
    return Patch.SCATTER.around(lambda stock, variable, value: stock(variable, merged(value)), on=optimizer)


def merge_in_order(optimizer: keras.Optimizer) -> None:
    """Changes a tf-keras optimizer for good. It merges rows after it has clipped them."""
    kind = type(optimizer)
    if hasattr(kind, "_deduplicate_sparse_grad"):
        Patch.TF_KERAS_MERGE.keep(lambda _: lambda gradients: list(map(merged, gradients)), on=optimizer)
    elif hasattr(kind, "_resource_apply_sparse_duplicate_indices"):

        def apply(values: tf.Tensor, variable: tf.Variable, indices: tf.Tensor, **kwargs: object) -> object:
            once = merged(tf.IndexedSlices(values, indices))
            return kind._resource_apply_sparse_duplicate_indices(
                optimizer, once.values, variable, once.indices, **kwargs
            )

        Patch.LEGACY_MERGE.keep(lambda _: apply, on=optimizer)


def checking_every_row(optimizer: keras.Optimizer) -> Scope:
    """A LossScaleOptimizer would look at one of each repeated row, and on a GPU at any one."""

    def check(stock: Function, gradients: list[Gradient]) -> tf.Tensor:
        return stock([one.values if isinstance(one, tf.IndexedSlices) else one for one in gradients])

    return Patch.CHECK_FINITE.around(check, on=optimizer)
