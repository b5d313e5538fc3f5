"""A training function whose data leads to NaN, or cannot be read at first."""

import keras
import numpy as np
import tensorflow as tf

import shardpoint

from .notes import Notes, digest


class Flaky(Exception):
    pass


def poisoned(run, out, fits=False, poison=(), flaky=(), width=8, rows=False):
    """One pass over 120 examples is 12 steps. Those in `flaky` cannot be read the first time."""
    notes, x = Notes(run, out), np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
    x[list(poison)] = np.nan

    def read(example, seed):
        index = int(example[0])
        if index in flaky and not (notes.out / f"flaked-{index}").exists():
            (notes.out / f"flaked-{index}").touch()
            raise ConnectionResetError("the peer hung up") if index == flaky[0] else Flaky
        return (x[index], x[index, :1]) if fits else (index, x[index])

    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(width, name="first"), keras.layers.Dense(1)])
        optimizer, table = keras.optimizers.Adam(0.01), shardpoint.ShardedEmbedding(run, 120, 4) if rows else None
        model.compile(optimizer, "mse") if fits else None
    if fits:
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey()),
            keras.callbacks.TerminateOnNaN(),
        ]
        history = run.fit(
            model, (np.arange(120),), map=read, batch_size=10, epochs=2, shuffle=False, callbacks=callbacks
        )
        notes.write("end", weights=digest(model.variables), history=history.history)
        return
    run.track(model=model, optimizer=optimizer, best=tf.Variable(np.inf), **({"table": table} if rows else {}))

    def replica_step(ids, x):
        with tf.GradientTape() as tape:
            losses = (table(ids) - x) ** 2 if rows else (model(x) - x[:, :1]) ** 2
        run.minimize(optimizer, losses, (table if rows else model).trainable_variables, tape=tape)

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=batch))
    for batch in run.batches((np.arange(120),), 10, map=read, shuffle=False):
        notes.obey()
        step(batch)
        notes.write("step", examples=batch[0].numpy().tolist())
    notes.write("end", weights=digest(model.variables + optimizer.variables))
