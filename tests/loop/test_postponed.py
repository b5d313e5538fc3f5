"""On a resume, weights get their first values only if those matter."""

import copy
import functools
import tempfile

import keras
import numpy as np
import pytest

import shardpoint
from tests.support.alone import train
from tests.support.tensorflow import bits, saved, tf


def stored(layer):
    with tempfile.TemporaryDirectory() as url:
        return shardpoint.open_checkpoint(saved(url, {"v": layer.kernel}))["v/.ATTRIBUTES/VARIABLE_VALUE"][...]


def loaded(layer):
    with tempfile.TemporaryDirectory() as url:
        shardpoint.restore({"v": layer.kernel}, saved(url, {"v": tf.Variable(tf.ones((600, 600)))}))
    return layer.kernel.numpy()


LOOKS = {
    "numpy": lambda layer: layer.kernel.numpy(),
    "call": lambda layer: layer(np.ones((1, 600), np.float32)),
    "trace": lambda layer: tf.function(lambda: layer.kernel + 1)(),
    "backend": lambda layer: layer.kernel.value.numpy(),
    "copy": lambda layer: copy.deepcopy(layer.kernel).numpy(),
    "save": stored,
    "restore": loaded,
    "update": lambda layer: (layer.kernel.assign_add(tf.ones((600, 600))), layer.get_weights()[0])[1],
}


@pytest.mark.parametrize("look", LOOKS)
def test_no_program_can_tell_and_a_restored_weight_is_never_drawn(tmp_path, monkeypatch, look):
    seen, draws, draw = [], [], keras.initializers.GlorotUniform.__call__

    def function(run):
        draws.clear()
        with run.strategy.scope():
            restored, looked_at, _, later = layers = [keras.layers.Dense(600) for _ in range(4)]
            for layer in layers:
                layer.build((None, 600))
            before = np.asarray(LOOKS[look](looked_at))
        run.track(restored=restored, looked_at=looked_at)
        run.track(later=later)
        for _ in run.steps():
            pass
        seen.append((before.tobytes(), bits([layer.kernel for layer in layers]), len(draws)))

    monkeypatch.setattr(keras.initializers.GlorotUniform, "__call__", lambda *a, **k: draws.append(1) or draw(*a, **k))
    train(function, tmp_path, 1, replicas=2)
    train(function, tmp_path, 2, replicas=2)
    assert seen[0][:2] == seen[1][:2]
    assert (seen[0][2], seen[1][2]) == (4, 2 if look == "restore" else 3)
    assert "_value" not in vars(keras.Variable)


def test_a_functional_model_resumes_exactly_without_being_called_first(tmp_path):
    def function(run, epochs):
        with run.strategy.scope():
            inputs = {"a": keras.Input((600,), name="a"), "b": keras.Input((3,), name="b")}
            outputs = keras.layers.Dense(600, name="c")(inputs["a"]), keras.layers.Dense(2, name="d")(inputs["b"])
            model = keras.Model(inputs, outputs)
            model.compile("adam", ["mse", "mae"], metrics=[["mae"], ["accuracy"]])
        x = {"a": np.ones((4, 600), np.float32), "b": np.ones((4, 3), np.float32)}
        history = run.fit(model, x, (x["a"], x["b"][:, :2]), epochs=epochs, verbose=0).history
        endings.append((bits(model.weights), history))

    endings = []
    for url, epochs in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        train(functools.partial(function, epochs=epochs), tmp_path / url)
    assert endings[0] == endings[2]


def test_a_hook_of_the_restore_sees_a_weight_that_it_has_loaded(tmp_path):
    class Looking(shardpoint.State):
        def deserialize(self, text):
            self.layer.kernel.numpy()

    def function(run):
        with run.strategy.scope():
            layer, looking = keras.layers.Dense(600), Looking()
            layer.build((None, 600))
        looking.layer = layer
        run.track(a=layer.kernel, b=looking)
        for _ in run.steps():
            layer.kernel.assign_add(tf.ones((600, 600)))
        means.append(round(layer.kernel.numpy().mean()))

    means = []
    train(function, tmp_path, 1)
    train(function, tmp_path, 2)
    assert means == [1, 2]


def test_a_later_call_of_fit_draws_what_it_would_have_without_the_resume(tmp_path):
    def function(run):
        x = keras.Input((4,))
        with run.strategy.scope():
            model = keras.Model(x, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(x, training=True)))
        for _ in range(2):
            with run.strategy.scope():
                model.compile("sgd", "mse")
            run.fit(model, np.ones((8, 4), np.float32), np.ones(8, np.float32), epochs=2, verbose=0)
        endings.append(bits(model.weights))

    endings = []
    for url, steps in (("whole", None), ("resumed", 1), ("resumed", None)):
        train(function, tmp_path / url, steps)
    assert endings[0] == endings[2]
