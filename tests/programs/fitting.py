"""Training functions that call run.fit."""

import random

import keras
import numpy as np
import tensorflow as tf

from .notes import Notes, digest

BATCH = 20


def fitting(run, out, export):
    """Its validation labels are noise, so it soon gets worse there, lowers its rate, and stops early."""
    notes, random = Notes(run, out), np.random.default_rng(0)
    x = random.normal(size=(161, 4)).astype(np.float32)
    with run.strategy.scope():
        layers = [
            keras.layers.Dense(8),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2)
    orders = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey())
    validation = x[100:], -x[100:, :1]
    history = run.fit(
        model,
        (x[:100], 3 * x[:100, :1]),
        batch_size=BATCH,
        validation_data=validation,
        callbacks=[orders, plateau, stopping],
    )
    run.export(model, export)
    outputs = np.asarray(model(x[:2])).tolist()
    notes.write(
        "end",
        weights=digest(model.variables + model.optimizer.variables),
        history=history.history,
        stopped=stopping.stopped_epoch,
        inputs=x[:2].tolist(),
        outputs=outputs,
    )


def scripted(run, out):
    """A script with no thought for workers, except that the last one alone stops it."""
    notes, x = Notes(run, out), np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)

    def draw(batch, logs):
        notes.obey()
        shared = [float(tf.random.normal([])), float(keras.random.normal([])), random.random(), np.random.rand()]
        notes.write("drawn", own=[run.rng.random()], shared=shared)
        model.stop_training = run.step == 10 and run.rank == run.world_size - 1

    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=draw),
            keras.callbacks.CSVLogger(f"{out}/log.csv"),
            keras.callbacks.ModelCheckpoint(f"{out}/best.keras", "loss", save_best_only=True),
        ]
        run.fit(model, x, x[:, :1], epochs=9, batch_size=8, callbacks=callbacks)
        if run.rank == 0:
            assert model.predict(x, verbose=0).shape == (32, 1)
            model.save(f"{out}/last.keras")
    model.load_weights(f"{out}/best.keras")
    notes.write("end", loss=model.evaluate(x, x[:, :1], verbose=0))
