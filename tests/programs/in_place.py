"""Programs whose workers can go on in place. They read their rank only within the loop, unless a habit says so."""

import contextlib
import itertools
import logging
import os
import random
import threading
import time
from pathlib import Path

import h5py
import keras
import numpy as np
import tensorflow as tf

import shardpoint

from .notes import Notes, digest

DATA = np.random.default_rng(0).normal(size=(44, 5)).astype("float32")
X, Y = DATA[:, :4], DATA[:, 4:]


class Noting(keras.callbacks.Callback):
    not_saved = ("notes",)

    def __init__(self, notes):
        super().__init__()
        self.notes, self.losses = notes, []

    def on_train_begin(self, logs=None):
        self.batches = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        self.notes.obey()

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])
        self.notes.write("step")

    def on_test_batch_end(self, batch, logs=None):
        self.notes.obey("validation ")


class Counted(keras.layers.Layer):
    """Notes when it is traced for training in this process."""

    times = ()

    def call(self, x, training=False):
        Counted.times += (time.time(),) * bool(training)
        return x


class Reshuffled(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(len(X))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[index * 11 :][:11]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class SlowNumbers:
    """Raises if it is read twice at once, as when a reading of one attempt goes on into the next."""

    def __init__(self):
        self.lock = threading.Lock()

    def __len__(self):
        return 120

    def __getitem__(self, index):
        return np.int64(index)

    def __getitems__(self, indices):
        assert self.lock.acquire(blocking=False), "two readings overlap"
        time.sleep(1.5 if 72 in indices else 0)
        self.lock.release()
        return np.array(indices)


def _pipeline():
    def jitter(x, y):
        return x + tf.random.normal([4], stddev=0.1), y

    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44).map(jitter)


def _ray_rows():
    import ray

    return ray.data.from_numpy(DATA)


def _split_row(row, seed):
    return row["data"][:4], row["data"][4:]


DATA_KINDS = {
    "arrays": lambda: (X, Y),
    "pipeline": lambda: _pipeline().batch(12),
    "own pipelines": lambda: (
        lambda place: _pipeline().shard(place.num_input_pipelines, place.input_pipeline_id).batch(6)
    ),
    "items": Reshuffled,
    "ray": _ray_rows,
}


def _model(middle=()):
    layers = keras.layers
    hidden = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3), Counted(), *middle]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])


def _have_habit(habit, run, out):
    if habit == "rank":
        assert run.rank >= 0
    elif habit == "count":
        assert run.world_size
    elif habit == "replicas":
        assert run.strategy.num_replicas_in_sync
    elif habit == "barrier":
        run.barrier()
    elif habit == "log file":
        logging.basicConfig(filename=Path(out, f"log-{os.getpid()}"), force=True)
    elif habit == "native file":
        h5py.File(Path(out, f"log-{os.getpid()}"), "w").close()


def fit_in_place(run, out, data="arrays", habit=None, sharded=False, epochs=5):
    """It has 4 steps an epoch."""
    notes = Notes(run, out)
    with run.strategy.scope():
        model, optimizer = _model(), keras.optimizers.Adam(0.01)
        model.compile(run.shard_optimizer(optimizer) if sharded else optimizer, "mse", metrics=["mae"])
    _have_habit(habit, run, out)
    noting, log = Noting(notes), Path(out, "epochs.csv")
    callbacks = [
        noting,
        keras.callbacks.CSVLogger(log),
        keras.callbacks.ReduceLROnPlateau(factor=0.7, patience=0, min_delta=9, min_lr=1e-3),
    ]
    maps = {"map": _split_row, "validation_map": lambda example, seed: example} if data == "ray" else {}
    settings = {"batch_size": 12, "epochs": epochs, "validation_data": (X[:20], Y[:20]), "callbacks": callbacks}
    history = run.fit(model, DATA_KINDS[data](), **settings, **maps)
    seen = {"history": history.history, "losses": noting.losses, "batches": noting.batches, "csv": log.read_text()}
    notes.write("end", weights=digest([*model.weights, *model.optimizer.variables]), after=random.random(), **seen)
    notes.write("traces", count=len(Counted.times), times=Counted.times)


def loop_in_place(run, out, recoverable=True, habit=None):
    notes, state = Notes(run, out), shardpoint.State(count=0)
    with run.strategy.scope():
        model, optimizer = _model(), keras.optimizers.Adam(0.01)
    run.track(model=model, optimizer=optimizer, state=state)
    _have_habit(habit, run, out)

    def losses_of(batch, training=False):
        return keras.losses.mean_squared_error(batch[1], model(batch[0], training=training))

    def replica_step(batch):
        with tf.GradientTape() as tape:
            losses = losses_of(batch, training=True)
        run.minimize(optimizer, losses, model.trainable_variables, tape=tape)
        return losses

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
    for batch in run.batches((X, Y), batch_size=12):
        with run.recoverable() if recoverable else contextlib.nullcontext():
            state["count"] += 1
            notes.obey()
            run.log(loss=step(batch))
            if run.every(4):
                state["score"] = run.evaluate(losses_of, _pipeline().batch(10).take(2).map(lambda x, y: (0 * x, 0 * y)))
            notes.write("step")
    notes.write("end", weights=digest([*model.weights, *optimizer.variables]), state=dict(state))


def adding(run, out, habit=None):
    """It needs no collective but a sum, so threads can stand in for its workers."""
    notes, state, starts = Notes(run, out), shardpoint.State(seen=[]), shardpoint.State(count=0)
    with run.strategy.scope():
        total, own_steps = tf.Variable(tf.constant(0, tf.int64)), tf.Variable(0)
        counter = itertools.count()
        if habit in ("equal untracked", "unequal untracked"):
            notes.kept = tf.Variable(1.0 if habit == "equal untracked" else random.SystemRandom().random())
    if habit == "tracked twice":
        run.track(total=total)
    run.track(state=state, starts=starts, own_steps=own_steps, **({} if habit == "tracked twice" else {"total": total}))
    _have_habit(habit, run, out)
    starts["count"] += habit == "change after track"
    if habit == "evaluation" or (habit == "evaluation if resumed" and run.resumed):
        run.evaluate(tf.identity, np.arange(4.0), 4)
    if habit == "block outside":
        with run.recoverable():
            pass
    numbers, size, seen = SlowNumbers() if habit == "slow input" else np.arange(120), 12, state["seen"]
    if habit == "generator":
        spec = tf.TensorSpec([12], tf.int64)
        numbers, size = (
            tf.data.Dataset.from_generator(np.arange(120).reshape(10, 12).tolist, output_signature=spec),
            None,
        )
    for batch in run.batches(numbers, size, shuffle=False):
        is_done = False
        with contextlib.nullcontext() if habit == "no block" else run.recoverable():
            seen.append(run.step)  # before the sum, so that a survivor has it to undo
            own_steps.assign(next(counter) * (habit == "python count"))
            if habit == "late variable" and run.step == 2:
                with run.strategy.scope():
                    notes.kept = tf.Variable(0.0, name="late")
            notes.obey()
            own = tf.reduce_sum(batch)
            total.assign_add(own if run.world_size == 1 else run.strategy.reduce("SUM", own, None))
            notes.write("step")
            is_done = True
        if habit == "break" and not is_done:
            break
    notes.write("end", total=int(total.numpy()), count=len(state["seen"]))


def fit_with_everything(run, out):
    """It has a sharded table, state in closures, a batch that leads to NaN, and callbacks that keep weights."""
    notes, state, scale, draws = Notes(run, out), shardpoint.State(epochs=[]), tf.Variable(0.0, name="scale"), []

    class Odd(keras.layers.Layer):
        def call(self, x, training=False):
            if training:
                scale.assign_add(0.01)
            return x * (1 + scale)

    class Model(keras.Model):
        def train_step(self, data):
            return {**super().train_step(data), "draw": tf.random.uniform(())}

    with run.strategy.scope():
        ids, x = keras.Input((), dtype="int64"), keras.Input((4,))
        model = Model((ids, x), _model([Odd()])(shardpoint.ShardedEmbedding(run, 7, 4)(ids) + x))
        model.compile(keras.optimizers.Adam(0.01), "mse")
    run.track(state=state)
    epochs, spoilt = state["epochs"], np.where(np.arange(44)[:, None] == 17, np.float32("nan"), X)
    callbacks = [
        Noting(notes),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(Path(out, "best.weights.h5"), save_best_only=True, save_weights_only=True),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: epochs.append(epoch),
            on_train_batch_end=lambda batch, logs: draws.append(float(logs["draw"])),
        ),
    ]
    numbers = np.arange(44) % 7
    validation = (numbers, X), Y
    history = run.fit(
        model, (numbers, spoilt), Y, batch_size=12, epochs=2, validation_data=validation, callbacks=callbacks
    )
    losses = {name: history.history[name] for name in ("loss", "val_loss")}
    notes.write("end", weights=digest(model.weights), state=dict(state), scale=float(scale), **losses)
    notes.write("draws", draws=draws)
