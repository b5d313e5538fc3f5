"""Models with embedding tables, which are trained in a run and by plain Keras."""

import keras
import numpy as np
import tensorflow as tf

import shardpoint

from .notes import Notes, digest

ROWS, WIDTH = 23, 3
RANDOM = np.random.default_rng(0)
IDS = (RANDOM.zipf(1.3, (40, 4)) - 1) % ROWS  # with many repeats, and with zeros
TARGETS = RANDOM.normal(size=(40, 1)).astype(np.float32)
FIRST = keras.initializers.Constant(RANDOM.normal(size=(ROWS, WIDTH)).astype(np.float32))
RULES = {"SGD": keras.optimizers.SGD, "Adagrad": keras.optimizers.Adagrad, "Adam": keras.optimizers.Adam}


def optimizer_of(case):
    rule, _, option = case.partition(" ")
    if option == "scaled":
        return keras.optimizers.LossScaleOptimizer(RULES[rule](0.1))
    return RULES[rule](0.1, **({option: 0.05} if option else {}))


def plain_table():
    return [keras.layers.Embedding(ROWS, WIDTH, FIRST, mask_zero=True), MeanOfUnmasked()]


def bag(run):
    return [shardpoint.ShardedEmbedding(run, ROWS, WIDTH, initializer=FIRST, mask_zero=True, combiner="mean")]


class MeanOfUnmasked(keras.Layer):
    def call(self, x, mask=None):
        counts = tf.cast(mask, x.dtype)[..., None]
        return tf.reduce_sum(x * counts, 1) / tf.maximum(tf.reduce_sum(counts, 1), 1)

    def compute_mask(self, x, mask=None):
        return None


def compiled(layers, case):
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(1))
    model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers, head])
    model.compile(optimizer_of(case), "mse")
    return model


def by_plain_keras(case):
    model = compiled(plain_table(), case)
    model.fit(IDS, TARGETS, batch_size=14, shuffle=False, verbose=0)
    return model.get_weights()


def fitted(run, layers, case):
    with run.strategy.scope():
        model = compiled(layers(), case)
    run.fit(model, IDS, TARGETS, batch_size=14, shuffle=False, verbose=0)
    return model


def spread_bags(run, out):
    """Notes this worker's rows after run.fit, and what a table gives for ragged bags, eagerly and in a trace."""
    with run.strategy.scope():
        (table,) = bag(run)
    ragged = tf.ragged.constant([[22, 0, 22, 1], [], [7 * run.rank]])
    vectors = [run.strategy.experimental_local_results(run.strategy.run(table, (ragged,)))[-1]]
    vectors += run.strategy.experimental_local_results(tf.function(lambda: run.strategy.run(table, (ragged,)))())[-1:]
    rows = fitted(run, lambda: bag(run), "Adagrad").weights[0].value.values[-1].numpy()
    Notes(run, out).write("end", rows=rows.tolist(), vectors=np.array(vectors).tolist())


def large_table(run, out, is_sharded=True):
    """Each step changes a few of the rows of a table of 10 MB."""
    notes, ids = Notes(run, out), np.random.default_rng(0).integers(0, 80_000, 640)
    with run.strategy.scope():
        table = shardpoint.ShardedEmbedding(run, 80_000, 32) if is_sharded else keras.layers.Embedding(80_000, 32)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adagrad(0.1), "mse")
    orders = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey())
    run.fit(model, ids, ids % 2, batch_size=16, callbacks=[orders], verbose=0)
    notes.write("end", digest=digest([*model.weights, *model.optimizer.variables]))
