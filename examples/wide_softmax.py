"""A classifier whose softmax is too wide for one worker. Each holds the weights of some classes, and their slots."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shardpoint


class WideSoftmax(keras.layers.Layer):  # type: ignore[misc]
    """Gives the logits of this worker's classes."""

    def __init__(self, run: shardpoint.Run, width: int, classes: int) -> None:
        super().__init__()
        self.own, self.workers = run.part(classes), run.world_size
        self.kernel = run.sharded_variable((width, classes), axis=1)

    def call(self, features: Any) -> Any:
        return tf.matmul(features, self.kernel)

    def losses_of(self, features: Any, labels: Any) -> Any:
        """The cross-entropy of this replica's examples. Every worker scores all examples against its own classes."""
        context = tf.distribute.get_replica_context()
        sizes = context.all_gather(tf.shape(labels, tf.int64), axis=0)
        logits = self(context.all_gather(features, axis=0))
        is_label = tf.one_hot(context.all_gather(tf.identity(labels), axis=0) - self.own.start, tf.shape(logits)[1])

        # The largest logit keeps the exponentials finite, and has no effect on the loss.
        largest = tf.reduce_max(context.all_gather(tf.stop_gradient(tf.reduce_max(logits, 1))[None], axis=0), 0)
        logits -= largest[:, None]
        own = tf.stack([tf.reduce_sum(tf.exp(logits), 1), tf.reduce_sum(logits * is_label, 1)])
        devices = context.num_replicas_in_sync // self.workers  # of one worker, which all hold the same classes
        total, chosen = tf.unstack(context.all_reduce("SUM", own) / devices, 2)

        first = tf.reduce_sum(sizes[: context.replica_id_in_sync_group])
        return (tf.math.log(total) - chosen)[first : first + tf.size(labels, tf.int64)]


def train(run: shardpoint.Run, classes: int = 100_000, width: int = 64, batch_size: int = 64) -> None:
    """Each example is a noisy code of its class, and a few classes are far more common than the rest."""
    random = np.random.default_rng(0)
    labels = (random.zipf(1.5, 20_000) * 7919) % classes
    codes = np.sin(np.outer(labels, random.uniform(0, 3, 32))) + random.normal(0, 0.1, (len(labels), 32))

    with run.strategy.scope():
        encoder = keras.Sequential([keras.Input((32,)), keras.layers.Dense(width, "tanh")])
        head = WideSoftmax(run, width, classes)
        optimizer = run.shard_optimizer(keras.optimizers.Adam(0.01, global_clipnorm=1.0))
    run.track(encoder=encoder, head=head, optimizer=optimizer)

    def replica_step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = head.losses_of(encoder(x), y)
        run.minimize(optimizer, losses, encoder.trainable_variables + head.trainable_variables, tape=tape)
        return losses

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=batch))
    for batch in run.batches((codes.astype(np.float32), labels), batch_size):
        with run.recoverable():
            run.log(loss=step(batch))
