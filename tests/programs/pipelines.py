"""Pipelines that tend to differ between workers. Each worker writes down what it has read."""

import json
import os
import random
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import shardpoint

Dataset = tf.data.Dataset
COUNT = 12


def note(out, run, **values):
    Path(out, f"read-{run.rank}.json").write_text(json.dumps(values))


def noted(run, workers=2):
    return [json.loads((run.out / f"read-{rank}.json").read_text()) for rank in range(workers)]


def chance(*shape):
    return np.random.RandomState(int.from_bytes(os.urandom(4))).rand(*shape).astype(np.float32)


class Noisy(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return np.repeat(chance(1), 4) + np.arange(4, dtype=np.float32)


def generated(items):
    return Dataset.from_generator(items, output_signature=tf.TensorSpec([None]))


DIFFERING = {
    "py_function": lambda run: Dataset.range(3).map(lambda n: tf.numpy_function(Noisy().__getitem__, [n], tf.float32)),
    "PyDataset": lambda run: Noisy(),
    "generator": lambda run: generated(lambda: (Noisy()[n] for n in range(3 - run.rank))),
    "sharded in Python": lambda run: generated(lambda: np.float32(np.arange(24).reshape(6, 4)[run.rank :: 2])),
    "sharded and random": lambda run: DIFFERING["py_function"](run).shard(2, run.rank),
}


def differing(run, out, name):
    run.track(state=shardpoint.State())
    note(out, run, shares=[batch.numpy().tolist() for batch in run.batches(DIFFERING[name](run))])


def previewed(run, out):
    """Worker 0 looks at each pipeline first. Every evaluation must still count each number once."""

    def sharded(data, context):
        return data.shard(context.num_input_pipelines, context.input_pipeline_id).batch(2)

    def in_python(shuffle):
        def make(context):
            shuffle(numbers := list(range(COUNT)))
            return Dataset.from_tensor_slices(np.array(numbers[context.input_pipeline_id :: 2])).batch(2)

        return make

    def look():
        if run.rank == 0:
            for make in pipelines.values():
                next(iter(make(tf.distribute.InputContext())))

    def counts(make):
        means = run.evaluate(lambda ids: {str(n): tf.cast(ids == n, tf.float32) for n in range(COUNT)}, make)
        return [round(mean * COUNT) for mean in means.values()]

    if run.rank == 0:
        Dataset.range(3).shuffle(3)
    outside = Dataset.range(COUNT).shuffle(COUNT)
    pipelines = {
        "shuffle": lambda context: sharded(Dataset.range(COUNT).shuffle(COUNT), context),
        "seeded": lambda context: sharded(Dataset.range(COUNT).shuffle(COUNT, seed=1), context),
        "made outside": lambda context: sharded(outside, context),
        "tf.random": lambda context: sharded(Dataset.from_tensor_slices(tf.random.shuffle(np.arange(COUNT))), context),
        "random": in_python(random.shuffle),
        "NumPy": in_python(np.random.shuffle),
        "default_rng": in_python(lambda numbers: np.random.default_rng().shuffle(numbers)),
        "cached": lambda context: pipelines["shuffle"](context).cache(f"{out}/own"),
    }
    run.track(state=shardpoint.State())
    look()
    trained = [int(n) for ids in run.batches(pipelines["made outside"]) for n in ids]
    look()
    found = {name: counts(make) for name, make in pipelines.items()}
    note(out, run, trained=trained, counts={**found, "common": counts(outside.cache(f"{out}/common").batch(4))})


def augmented(run, out, kills=False):
    """Mixes up every part of the batch in a parallel map, with a cache in files before it."""

    def blend(x, y):
        amount = tf.random.uniform([])
        return noise(x[None, None] * amount)[0, 0], y * amount

    def kill(batch, logs):
        if kills and run.rank == 1 and run.step in (2, 27) and not (mark := Path(out, f"killed-{run.step}")).exists():
            mark.touch()
            os._exit(1)

    noise = keras.layers.RandomBrightness(0.1, value_range=(-9, 9))
    x = np.random.default_rng(0).normal(size=(640, 3)).astype(np.float32)
    data = Dataset.from_tensor_slices((x, x[:, :1])).cache(f"{out}/cache-{kills}")
    data = data.map(blend, num_parallel_calls=tf.data.AUTOTUNE).batch(32)
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, trainable=False), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    history = run.fit(model, data, epochs=3, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=kill)])
    note(out, run, losses=history.history["loss"], weights=[one.tolist() for one in model.get_weights()])
