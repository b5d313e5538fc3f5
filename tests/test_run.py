"""What a training function can call, with several replicas in one process."""

import keras
import numpy as np
import pytest
import tf_keras

import shardpoint
from shardpoint.errors import MismatchError, UsageError
from tests.support.alone import train
from tests.support.tensorflow import bits, tf

X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
OPTIMIZERS = {
    "clipping": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.01),
    "accumulation with EMA": lambda: keras.optimizers.Adam(0.1, gradient_accumulation_steps=2, use_ema=True),
    "scaled accumulation": lambda: keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    ),
    "several": lambda: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), {".*bias": keras.optimizers.SGD(0.5)})
    ),
    "tf-keras": lambda: tf_keras.optimizers.SGD(0.1, clipnorm=0.01),
    "tf-keras, scaled": lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.legacy.SGD(0.1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_minimize_on_three_replicas_is_the_optimizers_own_update_on_one(tmp_path, name):
    layers = tf_keras.layers if "tf-keras" in name else keras.layers

    def make():
        dense, embedding = (
            layers.Dense(2, kernel_initializer="ones"),
            layers.Embedding(9, 2, embeddings_initializer="ones"),
        )
        dense(X), embedding(np.arange(2))
        return (
            lambda ids, x: tf.square(dense(x) * embedding(ids % 9)),
            dense.weights + embedding.weights,
            OPTIMIZERS[name](),
        )

    losses_of, expected, optimizer = make()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses_of(np.arange(64), X))
            loss = getattr(optimizer, "scale_loss", getattr(optimizer, "get_scaled_loss", tf.identity))(loss)
        optimizer.apply_gradients(
            zip(
                getattr(optimizer, "get_unscaled_gradients", list)(tape.gradient(loss, expected)), expected, strict=True
            )
        )

    def function(run):
        with run.strategy.scope():
            losses_of, weights, optimizer = make()
        run.track(weights=weights, optimizer=optimizer)

        def replica_step(batch):
            with tf.GradientTape() as tape:
                losses = losses_of(*batch)
            run.minimize(optimizer, losses, weights, tape=tape)

        step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
        for batch in run.batches((np.arange(64), X), 64):
            step(batch)
        for found, wanted in zip(weights, expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=2e-6)
            assert len(set(bits([found])[0])) == 1

    train(function, tmp_path, 2, replicas=3)


@pytest.mark.parametrize(
    "examples",
    [
        [{"x": [n / 2], "text": b"%d\0" % n} for n in range(7)],
        {"x": tf.range(7.0)[:, None] / 2, "text": [b"%d\0" % n for n in range(7)]},
    ],
)
def test_batches_keep_the_structure_and_span_epochs(tmp_path, examples):
    seen, epochs = [], []

    def function(run):
        run.track(state=shardpoint.State())
        for batch in run.batches(examples, 3):
            assert (batch["x"].dtype, batch["x"].shape) == (tf.float32, (3, 1))
            assert [b"%d\0" % (2 * x) for x in batch["x"][:, 0].numpy()] == batch["text"].numpy().tolist()
            seen.extend(batch["text"].numpy())
            epochs.append(run.epoch)

    for steps in (3, 7):
        train(function, tmp_path, steps)
    assert epochs == [0, 0, 0, 1, 1, 2, 2]
    assert [len(set(seen[start : start + 7])) for start in (0, 7, 14)] == [7] * 3


def test_log_evaluate_every_save_and_stop(tmp_path):
    def function(run):
        run.track(state=shardpoint.State())
        for batch in run.batches(np.arange(64.0), 64):
            run.log(mean=batch, number=run.step)
            if run.every(2):
                run.save()
            if run.step == 4:
                run.stop()
        assert run.evaluate(lambda x: {"each": x, "batch": tf.reduce_mean(x)}, np.arange(1001.0), 100) == pytest.approx(
            {"each": 500, "batch": 500}
        )
        assert run.evaluate(tf.square, np.array([3.0]), 9) == 9

    assert train(function, tmp_path, 100, replicas=3) == [{"mean": 31.5, "number": n} for n in range(5)]
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == [2, 4, 5]
    assert train(function, tmp_path, 100, replicas=3) == []  # as after a crash in the code that follows the loop
    assert len(train(function, tmp_path, 101, replicas=3)) == 96


def test_after_a_break_the_state_is_saved(tmp_path):
    def function(run):
        run.track(state=(state := shardpoint.State(n=0)))
        for step in run.steps():
            state["n"] += 1
            run.save()
            if step == 2:
                break

    train(function, tmp_path, 9)
    shardpoint.restore({"state": (state := shardpoint.State())}, tmp_path)
    assert state["n"] == shardpoint.checkpoints(tmp_path)[-1].step == 3


def test_a_variable_unrestored_after_the_first_step_commits_nothing(tmp_path):
    def function(run, adds=False):
        run.track(module=(module := tf.Module()), state=shardpoint.State())
        for _ in run.steps():
            if adds:
                module.late = tf.Variable(1.0)

    train(function, tmp_path, 1)
    with pytest.raises(MismatchError, match="module/late has no stored value"):
        train(lambda run: function(run, adds=True), tmp_path, 2)
    assert [info.step for info in shardpoint.checkpoints(tmp_path)] == [1]


def test_an_edited_learning_rate_wins_once(tmp_path):
    def function(run):
        with run.strategy.scope():
            optimizer = keras.optimizers.SGD(given)
        run.track(optimizer=optimizer)
        for _ in run.steps():
            rates.append(float(optimizer.learning_rate.numpy()))
            optimizer.learning_rate.assign(rates[-1] / 2)

    rates = []
    for steps, given in enumerate((4.0, 4.0, 0.5, 0.5, 4.0), 1):  # noqa: B007
        train(function, tmp_path, steps, replicas=2)
    assert rates == [4, 2, 0.5, 0.25, 4]


def test_dropout_differs_by_replica_on_any_layout(tmp_path):
    def function(run):
        with run.strategy.scope():
            dropout = keras.layers.Dropout(0.5, seed=1)
        run.track(dropout=dropout)
        for _ in run.steps():
            masks = run.strategy.experimental_local_results(
                run.strategy.run(lambda: dropout(tf.ones(64), training=True))
            )
            seen.extend(mask.numpy().tobytes() for mask in masks)

    seen = []
    for steps, replicas in enumerate((2, 1, 3), 1):
        train(function, tmp_path, steps, replicas)
    assert len(set(seen)) == len(seen) == 6


def tracked(run):
    run.track(state=shardpoint.State())
    return run


def table_with_a_plain_step(run):
    table = shardpoint.ShardedEmbedding(run, 5, 2)

    def replica_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(table(tf.constant([1])))
        tape.gradient(loss, table.trainable_variables)

    run.strategy.run(replica_step)


MISUSES = {
    "before the loop, or nothing would be saved": lambda run: run.steps(),
    "a run has one loop": lambda run: (tracked(run).steps(), run.steps()),
    "without a loop": tracked,
    r"shardpoint\.State": lambda run: run.track(epoch=3),
    "leave out batch_size": lambda run: tracked(run).batches(tf.data.Dataset.range(3), 2),
    "equally long": lambda run: tracked(run).batches(([1], [1, 2]), 2),
    "at least 2": lambda run: tracked(run).batches([1], 1),
    "takes numbers": lambda run: run.log(text="a"),
    "inside the function": lambda run: run.minimize(None, None, [], tape=None),
    "compiled": lambda run: run.fit(keras.Sequential(), [1]),
    "only run.minimize or run.fit can train it": table_with_a_plain_step,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(tmp_path, message):
    with pytest.raises(UsageError, match=message):
        train(MISUSES[message], tmp_path, 1, replicas=2)


def test_a_loaded_saved_model_is_fine_tuned_in_a_run(tmp_path):
    shardpoint.export_saved_model(
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), keras.layers.Dropout(0.1)]), tmp_path / "model"
    )

    def function(run):
        with run.strategy.scope():
            model, optimizer = shardpoint.load_saved_model(tmp_path / "model"), keras.optimizers.SGD(0.2, momentum=0.1)
        run.track(model=model, optimizer=optimizer)

        def replica_step(x):
            with tf.GradientTape() as tape:
                losses = tf.square(model(x) - x[:, :1])
            run.minimize(optimizer, losses, model.trainable_variables, tape=tape)
            return losses

        step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
        for batch in run.batches(X, 64):
            run.log(loss=step(batch))

    losses = [log["loss"] for steps in (3, 6) for log in train(function, tmp_path / "run", steps, replicas=2)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.1 * losses[0]


def test_fit_on_uneven_shares_gives_what_keras_gives(tmp_path):
    def model():
        made = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")]
        )
        made.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
        return made

    data, validation = (X, X[:, :1]), (X[:1], X[:1, 1:2])
    expected = model().fit(*data, batch_size=64, epochs=3, validation_data=validation, verbose=0).history

    def function(run):
        with run.strategy.scope():
            compiled = model()
        history = run.fit(compiled, data, batch_size=64, validation_data=validation).history
        assert history == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}

    train(function, tmp_path, 3, replicas=3)


def test_fit_with_masked_tokens_is_the_same_on_any_layout(tmp_path):
    tokens, histories = np.tril(np.ones((8, 8), np.int32)), []

    def function(run):
        with run.strategy.scope():
            model = keras.Sequential([keras.layers.Embedding(2, 1, embeddings_initializer="ones", mask_zero=True)])
            model.compile(keras.optimizers.SGD(0.1), "mse")
        data = tokens, np.arange(64, dtype=np.float32).reshape(8, 8, 1)
        histories.append(run.fit(model, data, batch_size=8, validation_data=data).history)

    for replicas in (1, 3):
        train(function, tmp_path / str(replicas), 2, replicas)
    assert histories[1] == {name: pytest.approx(values, rel=1e-5) for name, values in histories[0].items()}


@pytest.mark.parametrize("is_given", [True, False])
def test_validation_has_a_map_of_its_own(tmp_path, is_given):
    def halve(example, seed):
        return example[0] / 2, example[1]

    def function(run):
        with run.strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
            model.compile(keras.optimizers.SGD(0.0), "mae")
        data = np.full((7, 1), 2, np.float32), np.ones((7, 1), np.float32)
        given = {"validation_map": halve if is_given else lambda example, seed: example}
        history = run.fit(model, data, batch_size=7, validation_data=data, map=halve, **given).history
        assert history == {"loss": [0], "val_loss": [0 if is_given else pytest.approx(1)]}
        assert run.evaluate(lambda batch: batch[0], data, 5, map=halve) == 1

    train(function, tmp_path, 1, replicas=3)


def test_fit_ends_on_the_average_of_the_weights_as_keras_does_also_after_its_end(tmp_path):
    def model():
        made = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
        made.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9), "mse")
        return made

    expected = model()
    expected.fit(X, X[:, :1], batch_size=64, epochs=4, verbose=0)

    def function(run):
        with run.strategy.scope():
            compiled = model()
        run.fit(compiled, (X, X[:, :1]), batch_size=64)
        np.testing.assert_allclose(compiled.get_weights()[0], expected.get_weights()[0], atol=1e-5)

    for _ in range(2):
        train(function, tmp_path, 4, replicas=3)


@pytest.mark.parametrize(("shape", "weighted", "expected"), [((2, 2), 2, 0.5), ((2, 3), 2, 1.0), ((3, 2), 2, 2.0)])
def test_weights_with_fewer_axes_are_of_the_examples_if_they_can_be(tmp_path, shape, weighted, expected):
    def function(run):
        with run.strategy.scope():
            weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        run.track(weight=weight, optimizer=optimizer)

        def replica_step():
            with tf.GradientTape() as tape:
                losses = weight * np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
            run.minimize(optimizer, losses, [weight], tape=tape, weights=np.eye(weighted)[0])

        for _ in run.steps():
            run.strategy.run(replica_step)
        assert weight.numpy() == pytest.approx(-expected)

    train(function, tmp_path, 1)


def test_without_steps_a_break_ends_the_run_until_steps_are_given(tmp_path):
    def function(run):
        run.track(state=shardpoint.State())
        for step in run.steps():
            if step == 3 and run.total_steps is None:
                break
            run.log(step=step)

    assert [len(train(function, tmp_path, steps)) for steps in (None, None, 5)] == [3, 0, 2]
