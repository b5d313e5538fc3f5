"""Programs that must get the right result with no setting."""

import json
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import shardpoint

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def tell(out, name, value):
    Path(out, f"{name}.json").write_text(json.dumps(value))


def told(run, name):
    return json.loads((run.out / f"{name}.json").read_text())


def telling(run, out, rate=0.1, epochs=2, use_ema=False):
    """It tells what it began with."""

    def begin(logs):
        optimizer = model.optimizer
        state = [int(optimizer.iterations), float(optimizer.learning_rate), float(np.abs(optimizer.momentums[0]).sum())]
        tell(out, "began", [*state, notes["calls"], model.weights[0].numpy().tolist()])
        notes["calls"] += 1

    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(
            keras.optimizers.SGD(rate, momentum=0.5, use_ema=use_ema),
            "mse",
            metrics=[keras.metrics.R2Score(name="fit")],
        )
    run.track(notes=(notes := shardpoint.State(calls=0)))
    callback = keras.callbacks.LambdaCallback(on_train_begin=begin)
    run.fit(model, X, X[:, :1], epochs=epochs, batch_size=8, callbacks=[callback])
    tell(out, "ended", model.weights[0].numpy().tolist())


def scored_by_one(run, out):
    """Worker 0 takes a while to score a step, which the other does not wait for. The best is step 6."""
    with run.strategy.scope():
        weights = tf.Variable(0.0)
    run.track(weights=weights)
    for step in run.steps():
        weights.assign_add(1.0)
        if run.rank == 0 and run.every(3):
            time.sleep(0.1)
            run.log(val_loss=abs(step + 1 - 6))


def daily(run, out, kind, epochs=None):
    """It trains on all of the day's files, and then ships the model."""
    files = sorted(Path(out).glob("*.tfrecord"))
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    if kind == "files":
        records = shardpoint.TFRecords(f"{out}/*.tfrecord")
        run.fit(model, records, batch_size=2, epochs=epochs, map=lambda record, seed: ([float(record)], [1.0]))
    elif kind == "pipeline":
        records = tf.data.TFRecordDataset(files).map(lambda record: (tf.strings.to_number(record)[None], [1.0]))
        run.fit(model, records.batch(2), epochs=epochs)
    else:
        x = np.array([[float(record.numpy())] for record in tf.data.TFRecordDataset(files)])
        run.fit(model, x, np.ones(len(x)), batch_size=2, epochs=epochs)
    tell(out, "shipped", run.step)


def writing(run, out):
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    run.fit(model, X, X[:, :1], epochs=2, callbacks=[keras.callbacks.ModelCheckpoint("models/{epoch}.keras")])
    model.save("last.keras")
