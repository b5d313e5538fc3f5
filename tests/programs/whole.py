"""A script that treats a model with a sharded table as any Keras model, mostly on worker 0 alone."""

import time

import keras
import numpy as np

import shardpoint

from .notes import Notes

IDS = np.random.default_rng(0).integers(0, 11, 24)
TARGETS = np.random.default_rng(1).normal(size=(24, 1)).astype(np.float32)


def make_model(run):
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((), dtype="int64"), shardpoint.ShardedEmbedding(run, 11, 3), dense])
    model.compile(keras.optimizers.SGD(0.3, momentum=0.5), "mse")
    return model


def like_any_model(run, out):
    """The validation targets are the opposite of the training ones, so the first epoch is the best."""
    notes, ids = Notes(run, out), np.arange(11)
    with run.strategy.scope():
        model = make_model(run)

    def predict(name):
        if run.rank == 0:
            notes.write(name, values=model.predict(ids, verbose=0).tolist())

    callbacks = [
        keras.callbacks.ModelCheckpoint(out + "/epoch-{epoch}.keras"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: predict(f"epoch {epoch + 1}")),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
    ]
    run.fit(model, IDS, TARGETS, epochs=3, validation_data=(IDS, -TARGETS), callbacks=callbacks, shuffle=False)
    predict("best")
    if run.rank == 0:
        model.save_weights(f"{out}/best.weights.h5")
    model.set_weights([2 * weight for weight in model.get_weights()])
    predict("doubled")
    model.load_weights(f"{out}/best.weights.h5")
    predict("loaded")
    if run.rank == 0:
        time.sleep(0.5)  # the others have returned
        notes.write("table", values=model.layers[0].get_weights()[0].tolist())


def overtaken(run, out):
    """The others assign their parts while worker 0 is still to read them."""
    run.track(table=(table := shardpoint.ShardedEmbedding(run, 11, 3)))
    list(run.steps())
    if run.rank == 0:
        table.get_weights()
    table.table.assign(table.table * 2)
