"""Keras scripts that a seed puts together from layers, losses and steps that look at the whole batch."""

import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

WIDTH = 4


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(3, WIDTH)

    def call(self, x):
        return x + self.table(tf.range(3))


class Remembering(layers.Layer):
    """Keeps a queue, a running maximum and a count, all of which change its output."""

    def build(self, shape):
        self.queue, self.peak, self.count = (
            self.add_weight(one, "zeros", trainable=False) for one in ((5, WIDTH), (), ())
        )

    def call(self, x, training=False):
        changed = x + tf.reduce_mean(self.queue, 0) / (1 + self.peak) + self.count / 100
        if training:
            self.queue.assign(tf.concat([x[:, 0], self.queue], 0)[:5])
            self.peak.assign(tf.maximum(self.peak, tf.reduce_max(x)))
            self.count.assign_add(tf.cast(tf.shape(x)[0], tf.float32))
        return changed


class Balanced(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.reduce_mean(tf.nn.softmax(x), [0, 1]) ** 2))
        return x


def of(function):
    return lambda: layers.Lambda(function)


LAYERS = [
    *(Positions, Remembering, Balanced, layers.BatchNormalization, layers.LayerNormalization),
    lambda: layers.Dense(WIDTH, "tanh"),
    lambda: layers.Conv1D(WIDTH, 2, padding="same"),
    lambda: layers.GaussianNoise(0.2),
    lambda: layers.SpatialDropout1D(0.3),
    lambda: layers.SimpleRNN(WIDTH, return_sequences=True),
    of(lambda x: x - tf.reduce_mean(x, 0)),
    of(lambda x: (x + x[::-1]) / 2),
    of(lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, WIDTH])), tf.shape(x))),
    of(lambda x: tf.transpose(tf.cumsum(tf.transpose(x, [1, 0, 2])), [1, 0, 2])),
    of(lambda x: tf.split(tf.tanh(tf.concat([x, 2 * x], 0)), 2)[1]),
]
LOSSES = [
    lambda y, found: tf.reduce_mean((y - found) ** 2),
    lambda y, found: tf.reduce_sum((y - found) ** 2) / 20,
    lambda y, found: tf.reduce_mean(tf.reduce_logsumexp(y @ tf.transpose(found), 1) - tf.reduce_sum(y * found, 1)),
    lambda y, found: tf.reduce_mean((tf.transpose(y) @ found / 7 - tf.eye(WIDTH)) ** 2),
    lambda y, found: tf.reduce_mean(tf.sort(tf.reduce_mean((y - found) ** 2, 1))[-2:]),
    lambda y, found: tf.sqrt(tf.reduce_mean((y - found) ** 2)),
]


class Own(keras.Sequential):
    """Its `manner` is to clip by hand, to take a second pass at moved weights, or to add a gradient penalty."""

    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                found = self(x, training=True)
            loss = self.compute_loss(x, y, found)
            if self.manner == "penalty":
                loss += tf.reduce_mean(inner.gradient(found, x) ** 2) / 10
        return loss, found, list(map(tf.convert_to_tensor, tape.gradient(loss, self.trainable_weights)))

    def train_step(self, data):
        loss, found, gradients = self.gradients(*data)
        if self.manner == "clip":
            gradients, _ = tf.clip_by_global_norm(gradients, 0.5)
        if self.manner == "twice":
            moves = [gradient * 0.05 / (tf.linalg.global_norm(gradients) + 0.01) for gradient in gradients]
            for weight, move in zip(self.trainable_weights, moves, strict=True):
                weight.assign_add(move)
            gradients = self.gradients(*data)[2]
            for weight, move in zip(self.trainable_weights, moves, strict=True):
                weight.assign_sub(move)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {**self.compute_metrics(*data, found), "last": loss, "peaks": tf.reduce_max(found, 0)}


def script(seed):
    """With three replicas a batch of 7 gives uneven shares, and a last batch of 1 or 2 gives empty ones."""

    def function(scope, fit):
        choose, numbers = random.Random(seed), np.random.default_rng(seed)
        count, manner = choose.choice([15, 16, 19]), ["stock", "clip", "twice", "penalty"][seed % 4]
        x, y = (numbers.normal(size=(count, *shape)).astype("float32") for shape in ((3, WIDTH), (WIDTH,)))
        with scope():
            middle = [make() for make in choose.sample(LAYERS, 3)]
            middle = [one for one in middle if manner != "penalty" or not isinstance(one, layers.RNN)]
            always = [layers.BatchNormalization(momentum=0.7), layers.Dropout(0.2), layers.Flatten()]
            parts = [keras.Input((3, WIDTH)), layers.Dense(WIDTH), *middle, *always, layers.Dense(WIDTH)]
            model = (keras.Sequential if manner == "stock" else Own)(parts)
            model.manner = manner
            optimizer = choose.choice([optimizers.SGD(0.02, momentum=0.5), optimizers.Adam(0.01, epsilon=0.1)])
            model.compile(optimizer, choose.choice(LOSSES), metrics=["mae"], run_eagerly=seed % 7 == 6)
        return model, fit(model, x, y, epochs=2, batch_size=7, shuffle=False, verbose=0)

    return function


RANDOM = {f"random {seed}": script(seed) for seed in range(100)}
