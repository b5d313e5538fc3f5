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


def fit(url, strategy, terminate_at=None, die_in_save_after=None):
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
    model.fit(tf.data.Dataset.from_tensor_slices((X, X[:, :1])).batch(12), epochs=3, callbacks=callbacks, verbose=0)
    return {**history.history, "weights": model.get_weights()[-2].ravel().tolist()}


if __name__ == "__main__":
    own = tf.distribute.MultiWorkerMirroredStrategy()
    found = fit(sys.argv[1], own, **json.loads(sys.argv[3]))
    assert "ray" not in sys.modules
    Path(sys.argv[2], f"{own.cluster_resolver.task_id}.json").write_text(json.dumps(found))
