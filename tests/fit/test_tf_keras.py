"""run.fit gives a tf-keras model what its own model.fit gives it."""

import functools

import numpy as np
import pytest
import tf_keras

from shardpoint.errors import UsageError
from tests.programs.legacy import IDS, Accumulating, Rotating, X, Y, classifier, with_callbacks
from tests.support.alone import train
from tests.support.tensorflow import tf

pytestmark = pytest.mark.not_on_xla("plain tf-keras draws other first weights there, and lacks sparse updates")


def test_a_script_with_callbacks_is_the_same_through_a_resume_on_other_replicas(tmp_path):
    expected, found = with_callbacks(tmp_path), []
    written = (tmp_path / "log.csv").read_text()
    train(lambda run: with_callbacks(tmp_path, run), tmp_path / "run", 12, replicas=2)
    train(lambda run: found.append(with_callbacks(tmp_path, run)), tmp_path / "run", replicas=3)
    assert found[0] == {name: pytest.approx(values, rel=2e-4, abs=1e-5) for name, values in expected.items()}
    assert len(expected["loss"]) == 4 == (tmp_path / "log.csv").read_text().count("\n") - 1 == written.count("\n") - 1


def test_dropout_draws_the_same_after_a_resume_and_on_any_replicas(tmp_path):
    def function(run):
        with run.strategy.scope():
            model = classifier(tf_keras.optimizers.legacy.SGD(0.1, momentum=0.9))
        run.fit(model, [IDS, X], Y, batch_size=14, epochs=2, verbose=0)
        found.append(np.concatenate([one.ravel() for one in model.get_weights()]))

    found = []
    for url, steps, replicas in (("whole", None, 1), ("cut", 2, 2), ("cut", None, 2)):
        train(function, tmp_path / url, steps, replicas=replicas)
    np.testing.assert_allclose(found[2], found[0], rtol=1e-4, atol=1e-6)


def own_step():
    model = Accumulating()
    model.compile(tf_keras.optimizers.RMSprop(0.05))
    return model


def frozen_since_compile():
    model = tf_keras.Sequential([tf_keras.layers.Dense(n, kernel_initializer="ones") for n in (2, 1)])
    model.compile(tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(0.01)), "mse")
    model.layers[0].trainable = False
    return model


def averaged_eagerly():
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(tf_keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5), "mse", ["mae"], run_eagerly=True)
    return model


@pytest.mark.parametrize("make", [own_step, frozen_since_compile, averaged_eagerly])
def test_other_models_and_a_sequence(tmp_path, make):
    def function(run):
        with run.strategy.scope():
            models.append(make())
        logs.append(run.fit(models[-1], Rotating(), epochs=3, shuffle=False, verbose=0).history)

    models = [make()]
    logs = [models[0].fit(Rotating(), epochs=3, shuffle=False, verbose=0).history]
    train(function, tmp_path, 4, replicas=2)
    train(function, tmp_path, replicas=2)
    assert logs[-1] == {name: pytest.approx(values, rel=1e-4) for name, values in logs[0].items()}
    for found, expected in zip(models[-1].get_weights(), models[0].get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_pipeline_for_each_worker_is_refused_with_the_cure(tmp_path):
    def function(run):
        with run.strategy.scope():
            model = averaged_eagerly()
        run.fit(model, lambda context: tf.data.Dataset.from_tensor_slices((X, Y)).batch(2))

    with pytest.raises(UsageError, match="one dataset of global batches"):
        train(function, tmp_path)


def test_normalization_gives_the_fused_ops_result_and_gathers_nothing(tmp_path, caplog):
    def weights(run=None):
        tf_keras.utils.set_random_seed(0)
        with (run.strategy if run else tf.distribute.get_strategy()).scope():
            norms = [layers.BatchNormalization(momentum=0.5), layers.LayerNormalization()]
            first = [layers.Reshape((2, 2, 1), input_shape=(4,)), layers.Conv2D(3, 1)]
            model = tf_keras.Sequential([*first, *norms, layers.Flatten(), layers.Dense(1)])
            model.compile("sgd", "mse")
        fit = functools.partial(run.fit, model) if run else model.fit
        history = fit(X, Y, batch_size=14, shuffle=False, validation_data=(X, Y), verbose=0).history
        found.append(np.concatenate([history["val_loss"], *(one.ravel() for one in model.get_weights())]))

    layers, found = tf_keras.layers, []
    caplog.set_level("INFO", "shardpoint")
    weights()
    train(weights, tmp_path, replicas=2)
    np.testing.assert_allclose(found[1], found[0], rtol=1e-4, atol=1e-5)
    assert "need the whole batch" not in caplog.text
