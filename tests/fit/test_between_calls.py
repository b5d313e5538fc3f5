"""The code between two calls of run.fit sees on a resume what it saw the first time."""

import shutil

import keras
import numpy as np
import pytest

import shardpoint
from tests.programs.stored import stored_rounds
from tests.support.alone import train
from tests.support.servers import ROOT
from tests.support.tensorflow import bits

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def rounds(run, rate=0.25, width=4):
    """Each round trains on the examples that the last got most wrong. It gives what it saw after each."""
    with run.strategy.scope():
        base = keras.layers.Dense(width, trainable=False)
        layers = [base, keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        optimizers = keras.optimizers.Adam(rate, use_ema=True), keras.optimizers.SGD(1e-5, momentum=0.5)
    run.track(notes=(notes := shardpoint.State(epochs=0)))
    counting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: notes.update(epochs=notes["epochs"] + 1))
    chosen, seen = np.arange(8), []
    for optimizer in (*optimizers, optimizers[0]):
        with run.strategy.scope():
            model.compile(optimizer, "mse")
        run.fit(model, X[chosen], X[chosen, :1], epochs=2, batch_size=4, callbacks=[counting])
        chosen = np.argsort(np.abs(model.predict(X, verbose=0) - X[:, :1])[:, 0])[-8:]
        figures = run.step, run.epoch, notes["epochs"], run.rng.random(), float(optimizer.learning_rate)
        seen.append((figures, bits([*model.variables, *optimizer.variables])))
        optimizer.learning_rate = figures[-1] / 2
    return seen


def legs(url, *steps, replicas=2, **params):
    found = []
    for one in steps:
        train(lambda run: found.append(rounds(run, **params)), url, one, replicas)
    return found[-1]


def test_each_call_that_had_ended_gives_back_all_that_it_ended_on(tmp_path, caplog):
    expected = legs(tmp_path / "whole", None)
    assert legs(tmp_path / "resumed", 6, 9, None) == expected
    caplog.clear()
    assert legs(tmp_path / "resumed", None) == expected
    assert not caplog.text
    on_three = legs(tmp_path / "resumed", None, replicas=3)
    assert [(figures, [one[0] for one in values]) for figures, values in on_three] == [
        (figures, [one[0] for one in values]) for figures, values in expected
    ]


def test_an_edited_rate_reaches_a_later_call_with_that_optimizer(tmp_path):
    legs(tmp_path, 9, replicas=1)
    assert [figures[-1] for figures, _ in legs(tmp_path, 10, 11, rate=0.125, replicas=1)][::2] == [0.125, 0.0625]


def test_what_did_not_change_between_two_calls_is_kept_once_and_sent_once(tmp_path):
    train(lambda run: rounds(run, width=20_000), tmp_path, checkpoint={"every": 1})
    stored = shardpoint.open_checkpoint(tmp_path)
    assert sum(one.shape == (4, 20_000) for one in stored.values()) == 2  # the model's, and one copy for two calls
    before, last = shardpoint.checkpoints(tmp_path)[-3:-1]
    assert last.size - last.written > 2 * 4 * 4 * 20_000
    assert last.size == pytest.approx(before.size, rel=0.01)


def test_stored_calls_that_share_an_optimizer_train_on_at_their_stored_rate(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1-rounds", tmp_path / "stored")
    found = []
    for url, epochs in (("stored", 3), ("stored", 4), ("whole", 4)):
        train(lambda run, epochs=epochs: found.append(stored_rounds(run, epochs=epochs).get_weights()), tmp_path / url)
    for weight, expected in zip(*found[1:], strict=True):
        np.testing.assert_allclose(weight, expected, rtol=1e-5)
