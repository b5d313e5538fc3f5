import contextlib
import multiprocessing
import shutil
import signal
import time

import keras
import numpy as np
import pytest
import tf_keras

import shardpoint
from tests.support.tensorflow import bits, tf

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)


def fit(url, crash_at=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    stateful = [
        keras.callbacks.ReduceLROnPlateau(patience=2),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ]
    saving = shardpoint.KerasCallback(url, callbacks=stateful, keep_best="val_loss")

    def crash(epoch, logs):
        if epoch == crash_at:
            saving.on_train_end()
            raise KeyboardInterrupt

    callbacks = [*stateful, saving, keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    history = model.fit(
        X,
        3 * X[:, :1],
        epochs=50,
        batch_size=16,
        shuffle=False,
        validation_data=(X, -X[:, :1]),
        callbacks=callbacks,
        verbose=0,
    )
    return history, bits(model.variables + model.optimizer.variables)


def test_a_plain_fit_resumes_and_its_callbacks_act_on_the_same_epoch(tmp_path):
    whole, expected = fit(tmp_path / "whole")
    crash_at = whole.epoch[-1] - 1
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "crashed", crash_at)
    rest, found = fit(tmp_path / "crashed")
    assert found == expected
    assert rest.history == {name: values[crash_at:] for name, values in whole.history.items()}
    assert fit(tmp_path / "crashed")[0].epoch == []


def resumed_at(url, crash_at, make_callbacks, optimizer=lambda: keras.optimizers.SGD(0.1), epochs=7):
    """Gives the model and the callbacks after a fit that crashed once, or with None after a plain one."""

    def crash(epoch, logs):
        if epoch == crash_at and not crashed:
            crashed.append(callbacks[-1].on_train_end())
            raise KeyboardInterrupt

    crashed = []
    while True:
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(optimizer(), "mse")
        own = make_callbacks()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=crash), *own]
        callbacks += [] if crash_at is None else [shardpoint.KerasCallback(url, callbacks=own)]
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(X, X[:, :1], epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)
            return model, own


def test_min_delta_keeps_its_sign_over_a_resume(tmp_path):
    def callbacks():
        return [keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100.0)]

    plain, resumed = (resumed_at(tmp_path, crash_at, callbacks)[0] for crash_at in (None, 2))
    assert float(resumed.optimizer.learning_rate) == float(plain.optimizer.learning_rate) == pytest.approx(0.1 / 64)


def test_arrays_that_a_callback_changes_in_place_are_saved_as_they_are(tmp_path):
    class Summing(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.sums = [np.zeros(2)]

        def on_epoch_end(self, epoch, logs):
            self.sums[0] += 1

    assert resumed_at(tmp_path, 4, lambda: [Summing()])[1][0].sums[0].tolist() == [7, 7]


def test_a_finished_fit_with_an_average_of_its_weights_ends_on_it_again(tmp_path):
    def optimizer():
        return keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)

    plain, resumed, again = (resumed_at(tmp_path, crash_at, list, optimizer)[0] for crash_at in (None, 3, 99))
    assert bits(plain.weights) == bits(resumed.weights) == bits(again.weights)


def test_a_rate_that_an_earlier_fit_has_lowered_is_no_edit(tmp_path):
    for last in (3, 4):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.125), "mse")
        for epochs in (2, last):
            halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
            model.fit(X, X[:, :1], epochs=epochs, callbacks=[halving, shardpoint.KerasCallback(tmp_path)], verbose=0)
    assert float(model.optimizer.learning_rate) == 0.125 / 16


def preempted(url, package, signal_at=None, number=signal.SIGTERM, batch_size=8, **options):
    """An epoch has 4 steps."""

    def send(batch, logs):
        if int(model.optimizer.iterations.numpy()) + 1 == signal_at:
            signal.raise_signal(number)

    package.utils.set_random_seed(0)
    model = package.Sequential([package.layers.Dense(4), package.layers.BatchNormalization(), package.layers.Dense(1)])
    model.compile(package.optimizers.Adam(0.1), "mse", metrics=["mae"])
    own = [package.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2), package.callbacks.History()]
    callbacks = [*own, package.callbacks.LambdaCallback(on_train_batch_begin=send)]
    callbacks += [shardpoint.KerasCallback(url, callbacks=own, **options)] if url else []
    model.fit(
        X, X[:, :1], batch_size, epochs=3, shuffle=False, validation_data=(X, -X[:, :1]), callbacks=callbacks, verbose=0
    )
    return own[1].history, [weights.tobytes() for weights in model.get_weights()]


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_signal_saves_after_its_step_and_the_next_fit_goes_on_from_there(tmp_path, package):
    for at, number in ((2, signal.SIGTERM), (8, signal.SIGUSR1)):
        with pytest.raises(SystemExit, match="75"):
            preempted(tmp_path, package, at, number)
        stored = shardpoint.open_checkpoint(tmp_path)
        assert [stored[key][...] for key in stored if "optimizer/_iterations" in key] == [at]
    assert preempted(tmp_path, package) == preempted(None, package)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize(("every", "steps"), [(3, [0, 1, 1, 2, 2, 3]), ("1h", [1, 2, 3])])
def test_it_also_saves_within_an_epoch(tmp_path, every, steps):
    preempted(tmp_path, keras, every=every, keep_last=9)
    assert [one.step for one in shardpoint.checkpoints(tmp_path)] == steps
    stored = shardpoint.open_checkpoint(f"{tmp_path}@1")
    assert [stored[key][...] for key in stored if "optimizer/_iterations" in key] == [4]
    with pytest.raises(shardpoint.UsageError, match="every is a number of steps"):
        shardpoint.KerasCallback(tmp_path, every="often")


def test_after_a_fit_has_failed_a_signal_does_what_it_did_before(tmp_path):
    heard, model = [], keras.Sequential([keras.layers.Dense(1)])
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    model.compile("sgd", "mse")
    failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, X, callbacks=[shardpoint.KerasCallback(tmp_path), failing])
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)
    assert heard == [1]


def test_with_another_batch_size_the_epoch_begins_again(tmp_path, caplog):
    with pytest.raises(SystemExit):
        preempted(tmp_path, keras, 3)
    history, _ = preempted(tmp_path, keras, batch_size=16)
    stored = shardpoint.open_checkpoint(tmp_path)
    assert [stored[key][...] for key in stored if "optimizer/_iterations" in key] == [3 + 3 * 2]
    assert len(history["loss"]) == 3 and "epoch 1 begins again" in caplog.text


def dense(package, optimizer="sgd", **options):
    layers = [package.Input((4,)), package.layers.Dense(1, kernel_initializer="ones")]
    model = package.Sequential(layers)
    model.compile(optimizer, "mse", **options)
    return model


def fitted(model, url, *callbacks, epochs=2, x=X, **options):
    """An epoch has 4 steps."""
    callbacks = [*callbacks, shardpoint.KerasCallback(url, **options)] if url else []
    with contextlib.suppress(SystemExit):
        model.fit(x, X[:, :1], 8, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)
    return model


def signal_in_third_step(package):
    return package.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch == 2 and signal.raise_signal(signal.SIGTERM)
    )


def test_the_rate_of_a_legacy_optimizer_is_scheduled_once_an_epoch_and_can_be_edited(tmp_path):
    def rate_after(rate, *callbacks, epochs=2):
        halving = tf_keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model = dense(tf_keras, tf_keras.optimizers.legacy.Adam(rate))
        return float(fitted(model, tmp_path, halving, *callbacks, epochs=epochs).optimizer.learning_rate)

    rates = rate_after(0.5, signal_in_third_step(tf_keras)), rate_after(0.5), rate_after(2.0, epochs=3)
    assert rates == (0.25, 0.125, 1.0)


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_model_that_builds_only_on_integers_resumes(tmp_path, package):
    class OneHot(package.Model):
        def __init__(self):
            super().__init__()
            self.dense = package.layers.Dense(1, kernel_initializer="ones")
            self.compile("adam", "mse")

        def call(self, ids):
            return self.dense(tf.one_hot(ids, 5))

    ids = np.arange(32) % 5
    fitted(OneHot(), tmp_path, signal_in_third_step(package), x=ids)
    resumed, again, plain = (fitted(OneHot(), url, x=ids)(ids).numpy().tolist() for url in (tmp_path, tmp_path, None))
    assert resumed == again == plain


def test_a_step_of_ones_own_may_take_any_batch(tmp_path):
    class Own(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = tf_keras.layers.Dense(1)
            self.compile("sgd", "mse")

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            return super().train_step((data[0]["x"], data[0]["y"]))

    for epochs in (1, 2):
        model = fitted(Own(), tmp_path, epochs=epochs, x={"x": X, "y": X[:, :1]})
    assert int(model.optimizer.iterations) == 8


def test_a_second_phase_needs_a_url_of_its_own(tmp_path, caplog):
    model = fitted(dense(keras, "adam"), tmp_path / "first")
    fitted(model, tmp_path / "first")
    assert "trains nothing, as the stored one has ended with epoch 2" in caplog.text
    model.compile("adam", "mse")
    with pytest.raises(shardpoint.UsageError, match="a URL of its own"):
        fitted(model, tmp_path / "first", epochs=4)
    assert int(fitted(model, tmp_path / "second").optimizer.iterations) == 8
    shutil.rmtree(tmp_path / "first")
    assert int(fitted(model, tmp_path / "first").optimizer.iterations) == 16


@pytest.mark.parametrize("package", [keras, tf_keras])
def test_every_counts_steps_and_text_in_the_logs_is_no_metric(tmp_path, package):
    noting = package.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(time="12:00", all=[1, [2]]))
    fitted(dense(package, steps_per_execution=2), tmp_path, noting, epochs=1, every=2, keep_last=9)
    stored = shardpoint.checkpoints(tmp_path)
    assert [one.step for one in stored] == [0, 0, 1] and list(stored[-1].metrics) == ["loss"]


def test_a_forked_child_ends_on_sigterm(tmp_path):
    def fork(epoch, logs):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    codes = []
    fitted(dense(keras), tmp_path, keras.callbacks.LambdaCallback(on_epoch_end=fork), epochs=1)
    assert codes == [-signal.SIGTERM]
