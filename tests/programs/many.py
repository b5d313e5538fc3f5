"""A training function whose every part goes wrong if the workers' rows are gathered in another order than theirs."""

import keras
import numpy as np
import tensorflow as tf

import shardpoint

from .notes import Notes, local

IDS = np.random.default_rng(0).integers(0, 29, 54)
TARGETS = np.random.default_rng(1).normal(size=(54, 1)).astype(np.float32)


def neighbours(y, predicted):
    """A loss that compares each example with the next one."""
    errors = predicted - y
    return tf.reduce_mean(errors**2) + tf.reduce_mean(errors[1:] * errors[:-1])


def own_gathers(strategy):
    """The rows that each way of gathering gives. Replica r has r + 1 rows, which hold its number."""

    def rows(context):
        return tf.fill([context.replica_id_in_sync_group + 1], tf.cast(context.replica_id_in_sync_group, tf.float32))

    def in_replica(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            whole = tf.distribute.get_replica_context().all_gather(own, axis=0)
            half_of_squares = tf.reduce_sum(whole**2) / 2 / strategy.num_replicas_in_sync
        return whole, tape.gradient(half_of_squares, own) - own

    values = strategy.experimental_distribute_values_from_function(rows)
    whole, error = strategy.experimental_local_results(tf.function(lambda: strategy.run(in_replica, (values,)))())[-1]
    of_worker = tf.constant([strategy.experimental_local_results(values)[0].numpy()[0]])
    return {
        "all_gather": whole.numpy().tolist(),
        "gradient_error": float(tf.reduce_max(tf.abs(error))),
        "gather": strategy.gather(values, axis=0).numpy().tolist(),
        "one_for_each_worker": strategy.gather(of_worker, axis=0).numpy().tolist(),
    }


def in_order(run, out):
    drawn = keras.initializers.GlorotUniform(1)
    with run.strategy.scope():
        layers = [shardpoint.ShardedEmbedding(run, 29, 3), keras.layers.Dense(25, "tanh", kernel_initializer=drawn)]
        model = keras.Sequential([keras.Input((), dtype="int64"), *layers, keras.layers.Dense(1, None, False, drawn)])
        model.compile(run.shard_optimizer(keras.optimizers.SGD(0.1, momentum=0.9)), neighbours)
    history = run.fit(model, IDS, TARGETS, batch_size=27, epochs=1, shuffle=False)
    weights = [local(one).tolist() for one in model.weights]
    Notes(run, out).write("end", loss=history.history["loss"], weights=weights, **own_gathers(run.strategy))
