"""What the scripts for well-known methods share: their data, and a trainer that needs only a loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

from .script_parts import USUAL

_random = np.random.default_rng(1)
N = 21  # in batches of 8, the last has 5
ROWS = _random.normal(size=(N, 6)).astype("float32")
IMAGES = _random.uniform(size=(N, 8, 8, 2)).astype("float32")
LABELS = _random.integers(0, 3, N)
LENGTHS = _random.integers(3, 7, N)
WORDS = _random.integers(1, 11, (N, 6)) * (np.arange(6) < LENGTHS[:, None])
METHODS = {}


def method(*data, **given):
    """Makes a script of a function that gives a compiled model."""

    def register(make):
        def script(scope, fit):
            with scope():
                model = make()
            examples = data[0]() if callable(data[0]) else data
            return model, fit(model, *examples, **{**USUAL, "epochs": 2, **given})

        METHODS[make.__name__] = script
        return make

    return register


def adam():
    return optimizers.Adam(0.01, epsilon=1e-2)


def compiled(model, loss=None, optimizer=None, **options):
    model.compile(optimizer or adam(), loss, **options)
    return model


def net(inputs, outputs, *middle, activation=None):
    first = [keras.Input((inputs,)), layers.Dense(5, "tanh")]
    return keras.Sequential([*first, *middle, layers.Dense(outputs, activation)])


def unit(rows):
    return tf.math.l2_normalize(rows, -1)


def entropy(labels, logits):
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True))


class Trainer(keras.Model):
    """Minimizes `loss_of(self, data)`, and then calls `after(self)`. The other arguments become its attributes."""

    def __init__(self, loss_of, after=lambda _: None, **parts):
        super().__init__()
        self._functions = lambda: (loss_of, after)
        self.seeds, self.tracker = keras.random.SeedGenerator(7), keras.metrics.Mean(name="loss")
        for name, part in parts.items():
            setattr(self, name, part(self) if getattr(part, "__name__", "") == "<lambda>" else part)
        self.compile(adam())

    @property
    def metrics(self):
        return [self.tracker]

    def normal(self, shape):
        return keras.random.normal(shape, seed=self.seeds)

    def uniform(self, shape):
        return keras.random.uniform(shape, seed=self.seeds)

    def train_step(self, data):
        loss_of, after = self._functions()
        with tf.GradientTape() as tape:
            loss = loss_of(self, data) + sum(self.losses)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        after(self)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def frozen(model):
    model.trainable = False
    return model


def follow(target, source, rate=0.9):
    for slow, fast in zip(target.weights, source.weights, strict=True):
        slow.assign(rate * slow + (1 - rate) * fast)


def state(*shape, initializer="zeros"):
    return lambda model: model.add_weight(shape, initializer, trainable=False)
