"""The data and the small models that the Keras scripts share, and the list of those scripts."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

_random = np.random.default_rng(0)
N = 33  # in batches of 8, the last has one example
X = _random.normal(size=(N, 4)).astype("float32")
Y = (X[:, :1] - X[:, 1:2] / 2).astype("float32")
CLASSES = np.digitize(X[:, 0], [-0.5, 0.5])
FLAGS = (Y > 0).astype("float32")
WEIGHTS = _random.uniform(0.1, 2, N).astype("float32")
TOKENS = _random.integers(1, 9, (N, 5)) * (np.arange(5) < _random.integers(1, 6, (N, 1)))
USUAL = {"epochs": 3, "batch_size": 8, "shuffle": False, "verbose": 0}
SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def mlp(outputs=1, activation=None, *middle, **options):
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(5, "tanh", **options), *middle, layers.Dense(outputs, activation)]
    )


def simple(name, make=mlp, compiled=dict, data=lambda: (X, Y), given=dict):
    def function(scope, fit):
        with scope():
            model = make()
            model.compile(**{"optimizer": optimizers.SGD(0.05, momentum=0.5), "loss": "mse", **compiled()})
        return model, fit(model, *data(), **{**USUAL, **given()})

    SCRIPTS[name] = function


def dataset(*parts):
    return tf.data.Dataset.from_tensor_slices(parts).batch(8)
