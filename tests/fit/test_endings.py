"""The newest checkpoint has the weights that a fit ended with, and more epochs train on from those of its last step."""

import keras
import numpy as np
import pytest
import safetensors.numpy

import shardpoint
from tests.support import cli
from tests.support.alone import train

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def made(kind):
    layer = keras.layers.Dense(1, kernel_initializer="ones", name="d")
    model = keras.Sequential([keras.Input((4,)), layer], name="m")
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5, use_ema=kind == "average"), "mse")
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=kind == "best")
    return model, [stopping]


def plain(url, kind, epochs, more=()):
    model, callbacks = made(kind)
    model.fit(X, X[:, :1], 8, epochs, 0, [*more, *callbacks], shuffle=False)
    return model


def with_keras_callback(url, kind, epochs):
    return plain(url, kind, epochs, [shardpoint.KerasCallback(url)])


def under_run_fit(url, kind, epochs):
    def function(run):
        with run.strategy.scope():
            found.extend(made(kind))
        run.fit(found[0], X, X[:, :1], batch_size=8, epochs=epochs, callbacks=found[1], shuffle=False)

    found = []
    train(function, url, replicas=2)
    return found[0]


@pytest.mark.parametrize("fit", [under_run_fit, with_keras_callback])
@pytest.mark.parametrize("kind", ["best", "average"])
def test_what_comes_out_is_what_the_fit_ended_with(tmp_path, fit, kind):
    for epochs in (2, 2, 4):
        trained, expected, restored = fit(tmp_path / "run", kind, epochs), plain(None, kind, epochs), made(kind)[0]
        shardpoint.restore({"model": restored}, tmp_path / "run")
        for model in (trained, restored):
            np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], rtol=1e-5)
        np.testing.assert_allclose(trained.optimizer.momentums[0], expected.optimizer.momentums[0], rtol=1e-4)
    cli.shardpoint("export", tmp_path / "run", tmp_path / "out")
    exported = safetensors.numpy.load_file(tmp_path / "out.safetensors")
    assert sorted(exported) == ["m/d/bias", "m/d/kernel"]
    np.testing.assert_array_equal(exported["m/d/kernel"], trained.get_weights()[0])
