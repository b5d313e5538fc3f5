"""A variable that a loop changes is saved or refused, and a step that has made its update counts."""

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.errors import UsageError
from tests.support.alone import train
from tests.support.tensorflow import bits, tf

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def custom(run, make=lambda: None, use=lambda made: None, is_traced=True, body=lambda run, made, update: update()):
    with run.strategy.scope():
        model, optimizer = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), keras.optimizers.SGD(0.1)
        made = make()
    run.track(model=model, **({} if isinstance(made, keras.Optimizer) else {"optimizer": optimizer}))

    def on_replica(x):
        use(made)
        with tf.GradientTape() as tape:
            losses = (model(x) - 1)[:, 0] ** 2
        run.minimize(made if isinstance(made, keras.Optimizer) else optimizer, losses, model.weights, tape=tape)

    def step(x):
        run.strategy.run(on_replica, (x,))

    step = tf.function(step) if is_traced else step
    for batch in run.batches(X, 4):
        if body(run, made, lambda batch=batch: step(batch)) == "break":
            break
    return bits(model.weights)


def counter():
    return tf.Variable(0.0, False, name="seen", aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


UNTRACKED = {
    "seen": (counter, lambda variable: variable.assign_add(1.0)),
    "iteration": (keras.optimizers.Adam, lambda optimizer: None),
    "total|count": (keras.metrics.Mean, lambda metric: metric.update_state(1.0)),
    "seed_generator_state": (lambda: keras.random.SeedGenerator(1), lambda seed: keras.random.normal((), seed=seed)),
    "StateVar": (lambda: tf.random.Generator.from_seed(1), lambda generator: generator.normal(())),
}


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "eager"])
@pytest.mark.parametrize("name", UNTRACKED)
def test_untracked_state_is_refused_at_the_first_step(tmp_path, name, is_traced):
    steps = []

    def body(run, made, update):
        steps.append(update())

    with pytest.raises(UsageError, match=rf"has changed the variable \S*({name}|learning|momentum).*run\.track"):
        train(lambda run: custom(run, *UNTRACKED[name], is_traced, body), tmp_path, 3, replicas=2)
    assert (len(steps), shardpoint.checkpoints(tmp_path)) == (1, [])


def test_a_later_write_is_refused_before_anything_is_saved_unless_the_config_allows_it(tmp_path):
    def function(run):
        custom(run, counter, body=lambda run, made, update: (update(), run.every(4) and made.assign_add(1.0)))

    with pytest.raises(UsageError, match="has changed the variable seen"):
        train(function, tmp_path, 5)
    assert shardpoint.checkpoints(tmp_path) == []
    train(function, tmp_path, 5, recovery={"on_untracked": "afresh"})
    assert shardpoint.checkpoints(tmp_path)[-1].step == 5


def test_what_is_no_state_between_two_steps_is_not_refused(tmp_path):
    def make():
        teacher = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), keras.layers.Dropout(0.5)])
        return teacher, counter(), keras.metrics.Mean()

    def use(made):
        made[1].assign_add(tf.reduce_sum(made[0](X) + keras.random.normal(())))

    def body(run, made, update):
        update()
        made[1].assign(0.0)
        tf.Variable(0).assign_add(1)
        made[2].reset_state()
        run.evaluate(lambda x: (made[2].update_state(x), x)[1], X, 8)

    train(lambda run: custom(run, make, use, body=body), tmp_path, 3, replicas=2)
    assert shardpoint.checkpoints(tmp_path)[-1].step == 3


@pytest.mark.parametrize("replicas", [1, 2])
def test_run_fit_saves_the_variables_of_a_closure_that_training_changes(tmp_path, replicas):
    def function(run):
        with run.strategy.scope():
            seen, weight, constant = counter(), counter(), tf.Variable(1.0, False)

            def loss(wanted, found):
                return (found - wanted - seen.assign_add(0.125)) ** 2 * (weight + constant)

            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.01), loss)
        annealing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: weight.assign_add(0.5))
        for _ in range(2):
            run.fit(model, X, X[:, :1], epochs=2, batch_size=8, callbacks=[annealing])
        endings.append(bits([*model.weights, seen, weight]))

    endings = []
    for url, steps in (("whole", None), ("resumed", 3), ("resumed", 5), ("resumed", None)):
        train(function, tmp_path / url, steps, replicas)
    assert endings[-1] == endings[0]
    assert sum("/outside/" in key and "ended" not in key for key in shardpoint.open_checkpoint(tmp_path / "whole")) == 2


BREAKS = {
    "after": (3, lambda run, made, update: (update(), run.step == 2 and run.total_steps == 5 and "break")[1]),
    "before, with a count": (2, lambda run, made, update: (made(), BREAKS["before"][1](run, made, update))[1]),
    "before": (2, lambda run, made, update: "break" if run.step == 2 and run.total_steps == 5 else update()),
}


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "eager"])
@pytest.mark.parametrize("where", BREAKS)
def test_after_a_break_each_batch_is_still_applied_once(tmp_path, where, is_traced):
    (saved, body), endings = BREAKS[where], []

    def function(run):
        run.track(count=(count := tf.Variable(0, False)))
        endings.append(custom(run, lambda: tf.function(lambda: count.assign_add(1)), is_traced=is_traced, body=body))

    for url, steps in (("whole", 6), ("broken", 5), ("broken", 6)):
        train(function, tmp_path / url, steps, 2)
    assert [info.step for info in shardpoint.checkpoints(tmp_path / "broken")] == [saved, 6]
    assert endings[2] == endings[0]


def test_a_callback_may_draw_from_kerass_global_stream_within_the_scope(tmp_path):
    def function(run):
        keras.backend.clear_session()  # so that the stream is made in the scope
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            drawing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: keras.random.normal(()))
            run.fit(model, X, X[:, :1], batch_size=8, callbacks=[drawing])

    try:
        train(function, tmp_path, replicas=2)
    finally:
        keras.backend.clear_session()
    assert shardpoint.checkpoints(tmp_path)[-1].step == 2


def test_a_new_trace_draws_no_more_keys_for_its_collectives_than_an_old_one(tmp_path):
    """TensorFlow makes those keys at each call. A worker that drew more would hang the others."""

    @tf.function
    def step():
        return tf.compat.v1.get_default_graph().capture_call_time_value(key, tf.TensorSpec([], tf.int32))

    def key():
        keys.append(len(keys))
        return keys[-1]

    def function(run):
        run.track(state=shardpoint.State())
        assert [int(step()) for _ in run.steps()] == [0, 1, 2]

    keys = []
    train(function, tmp_path, 3)
