"""Noticing weights that are no longer finite, in one process."""

import re

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.errors import NotFiniteError
from shardpoint.loop import nan_check
from tests.support.alone import train
from tests.support.tensorflow import tf


def spoiling(value, at, dtype="float32", size=10, is_late=False):
    def function(run):
        module = tf.Module()
        module.mask, module.placeholder = tf.Variable([-np.inf, 0.0]), tf.Variable(np.nan)
        module.last_loss = tf.Variable(0.0, trainable=False)
        if not is_late:
            module.weight = tf.Variable(tf.zeros(size, dtype))
        run.track(module=module)
        for step in run.steps():
            if not hasattr(module, "weight"):
                module.weight, module.best = tf.Variable(tf.zeros(size, dtype)), tf.Variable(np.inf)
            module.last_loss.assign(np.nan)
            if step + 1 == at:
                module.weight[-1].assign(tf.constant(value, dtype))

    return function


@pytest.mark.parametrize(
    ("value", "dtype", "at", "is_late"),
    [
        (np.nan, "float32", 6, False),
        (-np.inf, "bfloat16", 9, True),
        (np.inf, "float16", 1, False),
        (np.nan, "float64", 1, True),
    ],
)
def test_it_is_named_and_never_saved(tmp_path, value, dtype, at, is_late):
    with pytest.raises(NotFiniteError) as raised:
        train(spoiling(value, at, dtype, is_late=is_late), tmp_path, 9, checkpoint={"every": 2})
    finite_step, step = re.fullmatch(
        r"module/weight .* after step (\d+), and by step (\d+)", str(raised.value)
    ).groups()
    assert int(finite_step) < at <= int(step)
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == list(range(2, at, 2))


def test_a_save_finds_what_the_turns_have_not_reached(tmp_path, monkeypatch):
    monkeypatch.setattr(nan_check.NanCheck, "check", lambda *args: None)
    with pytest.raises(NotFiniteError, match=r"module/weight .* by step 6"):
        train(spoiling(np.nan, 5, size=100_000), tmp_path, 20, checkpoint={"every": 3})
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == [3]


@pytest.mark.parametrize("is_late", [False, True])
def test_what_never_was_finite_or_is_no_weight_is_left_alone(tmp_path, is_late, caplog):
    train(spoiling(1.0, 2, is_late=is_late), tmp_path, 4, checkpoint={"every": 1})
    assert ("module/best is infinite after the step that made it" in caplog.text) == is_late
    assert "module/placeholder holds NaN" in caplog.text
    train(spoiling(np.nan, 6, is_late=is_late), tmp_path, 8, recovery={"on_nan": "continue"})
    assert shardpoint.checkpoints(tmp_path)[-1].step == 8


def test_an_overflow_that_a_loss_scale_skips_is_no_nan(tmp_path):
    optimizers = []

    def function(run):
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype="mixed_float16")])
            optimizers.append(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**20))
            model.compile(optimizers[0], "mse")
        run.fit(model, np.ones((8, 1)), np.full((8, 1), 9.0), batch_size=2)

    train(function, tmp_path, 4, replicas=2, checkpoint={"every": 1})
    assert optimizers[0].dynamic_scale.numpy() == 2.0**16


def test_the_turns_keep_to_their_share_of_the_time_and_see_a_spreading_nan_at_once(monkeypatch):
    """On a clock that counts 10 microseconds for each look, and a nanosecond for each element."""
    clock, is_finite = [0.0], nan_check._is_finite

    def timed(tensor, elements):
        clock[0] += 1e-5 + 1e-9 * len(range(tensor.shape[0])[elements])
        return is_finite(tensor, elements)

    monkeypatch.setattr(nan_check, "_is_finite", timed)
    monkeypatch.setattr(nan_check.time, "perf_counter", lambda: clock[0])
    weights = [tf.Variable(tf.zeros(100_000 if n % 2 else 10)) for n in range(100)]
    watching = nan_check.NanCheck({"weights": weights}, is_on=True)
    watching.begin(0)
    watching.check(1, 0.05)
    clock[0] = 0.0
    assert not any(watching.check(step, 0.05) for step in range(2, 502))
    assert 0.003 < clock[0] / (500 * 0.05) < 0.007
    for weight in weights:
        weight.assign(weight * np.nan)
    assert watching.check(502, 0.05) == "weights/0"


@pytest.mark.parametrize("is_late", [False, True])
def test_a_weight_that_an_optimizer_updates_is_watched_though_it_is_late_or_frozen_between_steps(tmp_path, is_late):
    def function(run):
        layer, optimizer = keras.layers.Dense(1), keras.optimizers.SGD(1e30)
        if not is_late:
            layer.build((1, 1))
            layer.trainable = False
        run.track(layer=layer, optimizer=optimizer)
        for step in run.steps():
            layer(tf.ones((1, 1)))
            layer.trainable = True
            optimizer.apply([tf.constant([[1e30 if is_late or step == 2 else 0.0]])], [layer.kernel])
            layer.trainable = is_late

    with pytest.raises(NotFiniteError, match="kernel"):
        train(function, tmp_path, 4, checkpoint={"every": 1})
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == ([] if is_late else [1, 2])


def test_weights_that_a_loop_broke_off_with_do_not_replace_an_export(tmp_path):
    def function(run):
        module = tf.Module()
        module.weight = tf.Variable(1.0)
        run.track(module=module)
        run.export(module, tmp_path / "model")
        for _ in run.steps():
            module.weight.assign(np.nan)
            break
        run.export(module, tmp_path / "model")

    with pytest.raises(NotFiniteError):
        train(function, tmp_path / "run", 4)
    assert float(tf.saved_model.load(tmp_path / "model").weight) == 1
