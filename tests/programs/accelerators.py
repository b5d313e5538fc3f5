"""Training functions for workers with several devices."""

import keras
import numpy as np
import tensorflow as tf

from .notes import Notes, digest


def devices(run, out):
    with run.strategy.scope():
        weight = tf.Variable(1.0)
    run.track(weight=weight)
    for _ in run.steps():
        pass
    Notes(run, out).write("end", devices=[copy.device for copy in weight._values])


def on_accelerators(run, out):
    """What a GPU is particular about: memory growth, repeated rows, and a gradient in bfloat16."""
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    notes = Notes(run, out)
    with run.strategy.scope():
        layers = [keras.layers.Embedding(20_000, 64), keras.layers.Dense(1, dtype="bfloat16")]
        model, optimizer = keras.Sequential([keras.Input((64,), dtype="int32"), *layers]), keras.optimizers.Adam()
        optimizer.build(model.weights)
    run.track(model=model, optimizer=optimizer)
    notes.write("start", weights=digest(model.weights + optimizer.variables))

    def replica_step(ids):
        with tf.GradientTape() as tape:
            losses = (tf.cast(model(ids), tf.float32) - tf.random.normal([tf.shape(ids)[0], 64, 1])) ** 2
        run.minimize(optimizer, losses, model.weights, tape=tape)

    step = tf.function(lambda ids: run.strategy.run(replica_step, args=(ids,)))
    for ids in run.batches(np.random.default_rng(0).integers(0, 20, (1000, 64), np.int32), 500):
        notes.obey()
        step(ids)
    notes.write("end", weights=digest(model.weights + optimizer.variables))
