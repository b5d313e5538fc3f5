"""Scripts for tf-keras, each of which is trained by its own model.fit and by run.fit."""

import contextlib

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from .notes import Notes

RANDOM = np.random.default_rng(0)
IDS, X = RANDOM.integers(0, 9, (42, 3)), RANDOM.normal(size=(42, 4)).astype(np.float32)
Y = (X[:, :1] > 0).astype(np.float32)


def classifier(optimizer, dropout="in its op"):
    tf_keras.utils.set_random_seed(1)
    ids, x = layers.Input((3,), dtype="int64"), layers.Input((4,))
    hidden = layers.Concatenate()([layers.Flatten()(layers.Embedding(9, 2)(ids)), x])
    hidden = layers.BatchNormalization()(layers.Dense(6, use_bias=False, kernel_regularizer="l2")(hidden))
    hidden = layers.Dropout(0.3, seed=5, force_generator=dropout == "saved")(hidden)
    model = tf_keras.Model([ids, x], layers.Dense(1, "sigmoid")(hidden))
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy", tf_keras.metrics.AUC(name="auc")])
    return model


class Predicting(tf_keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.found = 0, []

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1

    def on_epoch_end(self, epoch, logs=None):
        self.found.append(float(self.model.predict([IDS, X], verbose=0).sum()))
        logs["batches"] = self.batches


def callbacks(folder):
    stock = tf_keras.callbacks
    return [
        stock.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        stock.ReduceLROnPlateau(patience=1, min_delta=1.0),
        stock.EarlyStopping("val_loss", min_delta=1.0, patience=3, restore_best_weights=True),
        Predicting(),
        stock.CSVLogger(f"{folder}/log.csv"),
        stock.ModelCheckpoint(f"{folder}/best.h5", save_best_only=True, save_weights_only=True),
    ]


def with_callbacks(folder, run=None, more=(), dropout="saved"):
    with run.strategy.scope() if run else contextlib.nullcontext():
        model = classifier(tf_keras.optimizers.Adam(0.05, clipnorm=1.0), dropout)
    own, fit = callbacks(folder), (lambda *args, **kwargs: run.fit(model, *args, **kwargs)) if run else model.fit
    history = fit(
        [IDS, X], Y, batch_size=10, epochs=9, shuffle=False, validation_data=([IDS, X], 1 - Y),
        class_weight={0: 1, 1: 2}, callbacks=[*own, *more], verbose=0,
    )  # fmt: skip
    logs = {name: list(map(float, values)) for name, values in history.history.items()}
    weights = np.concatenate([one.ravel() for one in model.get_weights()]).tolist()
    return {**logs, "weights": weights, "found": own[3].found, "score": model.evaluate([IDS, X], Y, verbose=0)}


def tf_keras_script(run, out):
    notes = Notes(run, out)
    orders = tf_keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey())
    notes.write("end", **with_callbacks(out, run, [orders]))


class Accumulating(tf_keras.Model):
    """It has no input layer, a step of its own, and an update inside a branch."""

    def __init__(self):
        super().__init__()
        self.dense, self.tracker = layers.Dense(1, kernel_initializer="ones"), tf_keras.metrics.Mean("loss")
        self.count = tf.Variable(0, trainable=False, dtype=tf.int64)

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[1])) + tf.math.reduce_std(self(data[0]))
        pairs = list(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True))
        self.count.assign_add(1)
        tf.cond(self.count % 2 == 0, lambda: (self.optimizer.apply_gradients(pairs), 0)[1], lambda: 0)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


class Rotating(tf_keras.utils.Sequence):
    def __init__(self):
        self.shift = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = np.roll(np.arange(42), self.shift)[index * 8 :][:8]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.shift += 5
