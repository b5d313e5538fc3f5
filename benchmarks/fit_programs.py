"""The training functions that time a step of run.fit beside a peer's."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.measure import memory
from benchmarks.programs import note

_RANDOM = np.random.default_rng(0)
_EPOCHS = 11  # of which the first two are not counted


def _timing(library: Any, seconds: list[float], clock: Callable[[], float], then: Callable[[], object] = list) -> Any:
    """Gives a callback that notes how long each epoch takes, and calls `then` between two."""

    def end(*_: object) -> None:
        seconds[-1] += clock()
        then()

    return library.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seconds.append(-clock()), on_epoch_end=end)


def _classifier(library: Any, width: int) -> Any:
    layers = library.layers
    hidden = [layer for _ in range(3) for layer in (layers.Dense(width, "relu"), layers.Dropout(0.1))]
    model = library.Sequential([library.Input((256,)), *hidden, layers.Dense(10)])
    model.compile("adam", library.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def classifying(run: Any, out: str, width: int, batch: int, steps: int) -> None:
    """Epochs of ours and of the peer alternate. That is model.fit on one worker, and tf-keras's fit on several."""
    x, y = _RANDOM.random((batch * steps, 256), np.float32), _RANDOM.integers(0, 10, batch * steps)
    library = keras if run.world_size == 1 else __import__("tf_keras")
    with run.strategy.scope():
        model = _classifier(keras, width)
    with contextlib.nullcontext() if run.world_size == 1 else run.strategy.scope():
        peer = _classifier(library, width)
    ours, theirs = list[float](), list[float]()

    def peers_epoch() -> None:
        peer.fit(x, y, batch_size=batch, verbose=0, callbacks=[_timing(library, theirs, time.perf_counter)])

    timing = _timing(keras, ours, time.perf_counter, peers_epoch)
    run.fit(model, x, y, batch_size=batch, epochs=_EPOCHS, verbose=0, callbacks=[timing])
    note(out, ours=[one / steps for one in ours[2:]], theirs=[one / steps for one in theirs[2:]])


class Contrastive(keras.Sequential):
    def train_step(self, images: Any) -> Any:
        with tf.GradientTape() as tape:
            first, second = (tf.math.l2_normalize(self(images, training=True), 1) for _ in range(2))
            scores = first @ tf.transpose(second) / 0.1
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(scores)[0]), scores))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def contrasting(run: Any, out: str) -> None:
    """It counts processor time. The others wait while worker 0 runs plain Keras."""

    def make() -> Any:
        layers = keras.layers
        blocks = [[layers.Conv2D(n, 3, 2), layers.BatchNormalization(), layers.ReLU()] for n in (32, 64, 128)]
        front = [keras.Input((64, 64, 3)), layers.GaussianNoise(0.1), layers.Conv2D(16, 3, activation="relu")]
        head = [layers.GlobalAveragePooling2D(), layers.Dense(64)]
        model = Contrastive([*front, *(layer for block in blocks for layer in block), *head])
        model.compile("adam")
        return model

    images, ours, theirs, steps = _RANDOM.random((768, 64, 64, 3), np.float32), list[float](), list[float](), 3
    with run.strategy.scope():
        model = make()
    options: dict[str, Any] = {"batch_size": len(images) // steps, "epochs": 7, "verbose": 0}
    run.fit(model, images, **options, callbacks=[_timing(keras, ours, time.process_time)])
    if run.rank == 0:
        make().fit(images, **options, callbacks=[_timing(keras, theirs, time.process_time)])
        note(out, ours=[one / steps for one in ours[2:]], theirs=[one / steps for one in theirs[2:]])


class OwnStep(keras.Model):
    def train_step(self, data: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(data[1], self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def modelling_language(run: Any, out: str, own_step: bool) -> None:
    """The logits of a batch take 524 MB, so gathering them would show."""
    words, layers = _RANDOM.integers(0, 16_000, (256, 129)), keras.layers
    with run.strategy.scope():
        given = keras.Input((128,), dtype="int64")
        x = layers.Embedding(16_000, 64)(given)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x, use_causal_mask=True))
        model = (OwnStep if own_step else keras.Model)(given, layers.Dense(16_000)(x))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    run.fit(model, words[:, :-1], words[:, 1:], batch_size=64, verbose=0)
    note(out, peak=memory("VmHWM"))
