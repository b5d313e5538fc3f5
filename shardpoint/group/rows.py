"""Joining the replicas' rows in a program's own step, so that gradients flow back to where each row came from."""

import tensorflow as tf

from shardpoint.adapters import private, tpu
from shardpoint.errors import UsageError
from shardpoint.group.collectives import all_gather, all_sum


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def gather_rows(value: tf.Tensor) -> tf.Tensor:
    """Every replica's loss may depend on every row, so a row's gradient is the sum of what the replicas find for it."""
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy():
        raise UsageError("call run.all_gather inside the function that you give to run.strategy.run")
    is_dense = not isinstance(value, tf.RaggedTensor | tf.SparseTensor)
    if not is_dense or (value := tf.convert_to_tensor(value)).dtype == tf.string or not value.shape.rank:
        raise UsageError("run.all_gather takes a dense tensor of numbers, with a row for each example")
    if context.num_replicas_in_sync == 1:
        return value
    if private.is_compiled() and not tpu.is_tpu(context.strategy):
        raise UsageError("XLA cannot gather the replicas' rows, so leave out jit_compile or run.all_gather")
    rows = tf.shape(value, tf.int64)[:1]
    start = tf.reduce_sum(all_gather(rows)[: context.replica_id_in_sync_group])
    places = start + tf.range(rows[0]) if value.shape[0] is None else start + tf.range(value.shape[0], dtype=tf.int64)

    def joined(own: tf.Tensor) -> tf.Tensor:
        def forward(own: tf.Tensor) -> object:
            return tf.ensure_shape(all_gather(tf.stop_gradient(own)), [None, *value.shape[1:]]), cut

        return tf.custom_gradient(forward)(tf.convert_to_tensor(own))

    def cut(whole: tf.Tensor) -> tf.Tensor:
        def forward(whole: tf.Tensor) -> object:
            return tf.gather(all_sum([tf.stop_gradient(whole)])[0], places), joined

        return tf.custom_gradient(forward)(tf.convert_to_tensor(whole))

    return joined(value)
