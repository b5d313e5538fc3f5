"""A script with a MultiWorkerMirroredStrategy of its own, which takes only the checkpoints from Shardpoint.

Its arguments are the run, the folder for its notes, and a JSON object of orders.
"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

import shardpoint
from shardpoint.stores.local import LocalBackend

X = np.random.default_rng(0).normal(size=(48, 300)).astype(np.float32)


def fit(url, strategy, terminate_at=None, die_in_save_after=None, files=None):
    """An epoch has 4 steps. Worker 1 obeys the orders."""

    def obey(batch, logs):
        step = int(model.optimizer.iterations.numpy()) + 1
        if rank == 1 and step == terminate_at:
            signal.raise_signal(signal.SIGTERM)
        if rank == 1 and step == die_in_save_after:
            LocalBackend.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    rank = strategy.cluster_resolver.task_id if strategy.cluster_resolver else 0
    tf_keras.utils.set_random_seed(0)
    with strategy.scope():
        model = tf_keras.Sequential([tf_keras.Input((300,)), tf_keras.layers.Dense(200), tf_keras.layers.Dense(1)])
        model.compile(tf_keras.optimizers.SGD(1e-3, momentum=0.9), "mse", metrics=["mae"])
    history = tf_keras.callbacks.History()
    callbacks = [tf_keras.callbacks.LambdaCallback(on_train_batch_begin=obey), history]
    callbacks += [shardpoint.KerasCallback(url, callbacks=[history])] if url else []
    rows = tf.data.Dataset.from_tensor_slices((X, X[:, :1])).shuffle(48)
    if files:
        numbers = tf.data.TextLineDataset(files).map(lambda line: tf.strings.to_number(line, tf.int32))
        rows = numbers.map(lambda number: (tf.gather(X, number), tf.gather(X, number)[:1]))
    model.fit(rows.batch(12), epochs=3, callbacks=callbacks, verbose=0)
    return {**history.history, "weights": model.get_weights()[-2].ravel().tolist()}


def loop(url, strategy, steps, storage_options=None):
    """A loop of the script's own, with a Checkpointer."""
    with strategy.scope():
        weights, examples = tf.Variable(tf.zeros(X.shape[1:])), tf_keras.metrics.Sum()

    def replica_step(rows):
        context = tf.distribute.get_replica_context()
        own = rows[context.replica_id_in_sync_group :: context.num_replicas_in_sync]
        examples.update_state(tf.shape(own)[0])
        return tf.reduce_sum(own, 0)

    root = tf.train.Checkpoint(weights=weights, examples=examples)
    with shardpoint.Checkpointer(url, storage_options=storage_options) as checkpointer:
        for step in range(checkpointer.restore(root).step or 0, steps):
            total = strategy.reduce("SUM", strategy.run(replica_step, args=(tf.constant(X[6 * step :][:6]),)), None)
            weights.assign(weights / 2 + total)
            checkpointer.save(step + 1, root)
    return {"weights": weights.numpy().tolist(), "examples": float(examples.result())}


if __name__ == "__main__":
    own, orders = tf.distribute.MultiWorkerMirroredStrategy(), json.loads(sys.argv[3])
    found = (loop if "steps" in orders else fit)(sys.argv[1], own, **orders)
    assert "ray" not in sys.modules
    Path(sys.argv[2], f"{own.cluster_resolver.task_id}.json").write_text(json.dumps(found))
