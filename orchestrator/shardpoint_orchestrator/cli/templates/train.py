"""A first training function: it tells three interleaved spirals apart. Put your own model and data in."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shardpoint


def spirals(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    labels, radius = random.integers(0, 3, count), random.uniform(0.1, 1, count)
    angle = 4 * radius + labels * 2 * np.pi / 3 + random.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).astype("float32"), labels


def train(run: shardpoint.Run, learning_rate: float) -> None:
    with run.strategy.scope():
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu"), keras.layers.Dense(3)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        optimizer = keras.optimizers.Adam(learning_rate)
    run.track(model=model, optimizer=optimizer)  # restores, where there is something to resume

    def replica_step(batch: Any) -> tf.Tensor:
        points, labels = batch
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(
                labels, model(points, training=True), from_logits=True
            )
        run.minimize(optimizer, losses, model.trainable_variables, tape=tape)
        return losses

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
    for batch in run.batches(spirals(3000), batch_size=96):  # the global batch; this worker's share of it
        with run.recoverable():  # if another worker is lost, this one goes on from the restored step
            run.log(loss=step(batch))
