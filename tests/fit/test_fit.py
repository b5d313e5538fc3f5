"""What run.fit refuses or warns of, and what it does where plain Keras has no answer."""

import functools

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.errors import MismatchError, UsageError
from tests.support.alone import train
from tests.support.tensorflow import bits, running_ops, tf

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = X[:, :1]


def compiled(run, *layers, kind=keras.Sequential, **options):
    with run.strategy.scope():
        model = kind([keras.Input((4,)), *(make() for make in layers), keras.layers.Dense(1)])
        model.compile(**{"optimizer": keras.optimizers.SGD(0.01, momentum=0.9), "loss": "mse", **options})
    return model


def with_step(loss_of, optimizer=None):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self(data[0]) - data[1])
            (optimizer or self.optimizer).apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    return Own


def test_the_run_says_once_what_it_could_not_split(tmp_path, caplog):
    caplog.set_level("INFO", "shardpoint")
    kind = with_step(lambda error: tf.reduce_mean(tf.sort(error[:, 0])[-3:] ** 2))
    train(lambda run: run.fit(compiled(run, kind=kind), X[:14], Y[:14], epochs=2, batch_size=8), tmp_path, replicas=2)
    (line,) = caplog.messages
    assert line.startswith("These ops need the whole batch: TopKV2")
    assert "each step gathers 0.0 kB, and every replica repeats about 0% of its products" in line


def test_jit_compile_compiles_what_each_replica_computes(tmp_path):
    def function(run):
        run.fit(compiled(run, lambda: keras.layers.Dense(3, "tanh"), jit_compile=True), X, Y)

    with running_ops() as types:
        train(function, tmp_path, replicas=2)
    assert types & {"_XlaRun", "Tanh", "TanhGrad"} == {"_XlaRun"}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_trainer_without_call_evaluates_with_a_layer_that_it_has_yet_to_build(tmp_path, replicas):
    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.probe, self.score = (
                keras.layers.Dense(4, kernel_initializer="identity"),
                keras.metrics.Mean(name="score"),
            )

        def train_step(self, data):
            return {}

        def test_step(self, data):
            return {"score": self.score(self.probe(data[0]) ** 2)}

    def function(run):
        with run.strategy.scope():
            (model := Trainer()).compile()
        run.fit(model, X, Y)
        found = model.evaluate(X, Y, batch_size=6, verbose=0, return_dict=True)
        assert found == {"score": pytest.approx(np.mean(X**2), rel=1e-5)}

    train(function, tmp_path, replicas=replicas)


def test_a_distributed_counter_and_rate_are_numbers(tmp_path):
    def function(run):
        run.fit(model := compiled(run), X, Y, batch_size=8)
        assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (2, pytest.approx(0.01))

    train(function, tmp_path, replicas=2)


def test_each_replica_may_normalize_its_own_share(tmp_path):
    """Two replicas then train as one does on layers that normalize each half of the batch."""

    class ByHalves(keras.layers.BatchNormalization):
        def call(self, inputs, training=None):
            moments = [tf.nn.moments(half, 0) for half in tf.split(inputs, 2)]
            pairs = zip(tf.split(inputs, 2), moments, strict=True)
            return tf.concat([tf.nn.batch_normalization(x, *m, self.beta, self.gamma, 1e-3) for x, m in pairs], 0)

    def function(run, kind, **options):
        model = compiled(run, lambda: keras.layers.Dense(3), kind)
        run.fit(model, X, Y, epochs=2, batch_size=8, shuffle=False, **options)
        found.append(np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights]))

    found = []
    train(lambda run: function(run, ByHalves), tmp_path / "halves")
    for name, own in (("own", True), ("whole", False)):
        kind = keras.layers.BatchNormalization
        train(functools.partial(function, kind=kind, per_replica_statistics=own), tmp_path / name, replicas=2)
    np.testing.assert_allclose(found[1], found[0], atol=1e-5)
    assert np.abs(found[2] - found[0]).max() > 1e-3


WARNINGS = {
    "steps_per_execution is ignored": lambda run: run.fit(compiled(run, steps_per_execution=2), X, Y),
    "steps end the run in epoch 3 of 9": lambda run: run.fit(compiled(run), X, Y, epochs=9),
    "call 2 of run.fit trains nothing": lambda run: [run.fit(compiled(run), X, Y) for _ in range(2)],
    "ran out before steps_per_epoch": lambda run: run.fit(
        compiled(run), X, Y, epochs=1, batch_size=16, steps_per_epoch=2
    ),
}


@pytest.mark.parametrize("message", WARNINGS)
def test_a_difference_from_plain_keras_is_warned_of(tmp_path, caplog, message):
    train(WARNINGS[message], tmp_path, 2, replicas=2)
    assert message in caplog.text


def untracked_optimizer(run):
    with run.strategy.scope():
        optimizer = keras.optimizers.SGD()
    run.fit(compiled(run, kind=with_step(tf.reduce_mean, optimizer)), X, Y)


ENDLESS = tf.data.Dataset.from_tensors((X, Y)).repeat()
ERRORS = {
    "which would not be saved": untracked_optimizer,
    "needs steps_per_epoch": lambda run: run.fit(compiled(run), ENDLESS, epochs=2),
    "needs validation_steps": lambda run: run.fit(compiled(run), X, Y, validation_data=ENDLESS),
    "validation_split needs examples with an index": lambda run: run.fit(compiled(run), ENDLESS, validation_split=0.1),
    "epochs must be a whole number": lambda run: run.fit(compiled(run), X, Y, epochs=2.5),
    "not both": lambda run: run.fit(compiled(run), X, Y, class_weight={0: 1}, sample_weight=Y),
    "equally long": lambda run: run.fit(compiled(run), X, Y[1:]),
    "leaves one side": lambda run: run.fit(compiled(run), X, Y, validation_split=0.99),
    "calls of run.fit alone": lambda run: (run.fit(compiled(run), X, Y), run.steps()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_misuse_is_explained(tmp_path, message):
    with pytest.raises(UsageError, match=message):
        train(ERRORS[message], tmp_path, replicas=2)


def test_validation_the_checkpoint_and_the_export_score_the_same_with_batch_statistics(tmp_path):
    x = np.sort(X, axis=0)  # so that the replicas see very different examples

    def model(run):
        return compiled(run, lambda: keras.layers.BatchNormalization(momentum=0.5))

    def function(run):
        trained = model(run)
        scores.append(run.fit(trained, x, Y, epochs=2, shuffle=False, validation_data=(x, Y)).history["val_loss"][-1])
        scores.append(run.evaluate(lambda batch: (trained(batch[0]) - batch[1]) ** 2, (x, Y), 16))
        scores.append(trained.evaluate(x, Y, verbose=0))
        run.export(trained, tmp_path / "model")

    scores = []
    train(function, tmp_path / "run", replicas=2)
    restored = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    shardpoint.restore({"model": restored}, tmp_path / "run")
    scores += [np.mean((one(x) - Y) ** 2) for one in (restored, tf.saved_model.load(tmp_path / "model"))]
    assert scores == pytest.approx([scores[0]] * 5, rel=1e-5)


def test_a_metric_that_was_made_outside_the_scope_counts_all_replicas(tmp_path):
    def function(run):
        model = compiled(run, metrics=[keras.metrics.TruePositives(-0.0, "count")])
        model.set_weights([np.zeros((4, 1)), np.full(1, 0.5)])
        assert run.fit(model, X, np.ones(16)).history["count"] == [16]

    train(function, tmp_path, replicas=3)


def two_calls(run, calls=2):
    """With shuffles, dropout, and a second model that draws its first weights after the first call."""
    data, trained = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16).batch(4), []
    for _ in range(calls):
        trained.append(compiled(run, lambda: keras.layers.Dropout(0.5)))
        run.fit(trained[-1], data, epochs=2)
    return bits([variable for model in trained for variable in model.variables])


def test_several_calls_resume_bit_for_bit(tmp_path, caplog):
    endings = []
    for url, steps in (("whole", None), *(("resumed", steps) for steps in (3, 8, 9, 14, None))):
        train(lambda run: endings.append(two_calls(run)), tmp_path / url, steps, replicas=2)
    assert endings[-1] == endings[0]
    assert "had ended" not in caplog.text
    with pytest.raises(MismatchError, match=r"reached call 2 of run\.fit, and the program makes 1"):
        train(lambda run: two_calls(run, calls=1), tmp_path / "resumed", replicas=2)


def test_raising_epochs_trains_on(tmp_path):
    def function(run):
        epochs.append(run.fit(compiled(run), x=X, y=Y, epochs=len(epochs) + 2).epoch)

    epochs = []
    for _ in range(2):
        train(function, tmp_path)
    assert epochs == [[0, 1], [0, 1, 2]]
    assert shardpoint.checkpoints(tmp_path)[-1].step == 3


@pytest.mark.parametrize(
    ("metric", "hint"), [("val_los", "Did you mean val_loss?"), ("auc", "There are: epoch_loss"), ("val_loss", "")]
)
def test_a_best_metric_that_is_not_logged_is_named_after_the_first_validation(tmp_path, caplog, metric, hint):
    def check(epoch, logs):
        assert [hint in message for message in caplog.messages] == [True] * bool(hint and epoch)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=check)]
    train(
        lambda run: run.fit(compiled(run), X, Y, epochs=2, batch_size=8, validation_data=(X, Y), callbacks=callbacks),
        tmp_path,
        checkpoint={"keep": {"best": {"metric": metric, "mode": "min"}}},
    )


@pytest.mark.parametrize("validation", [{"validation_split": 0.25}, {"validation_data": (X, Y)}], ids=["split", "data"])
def test_with_a_map_the_validation_examples_need_one_too(tmp_path, validation):
    with pytest.raises(UsageError, match="has a map and no validation_map"):
        train(lambda run: run.fit(compiled(run), X, Y, map=lambda example, seed: example, **validation), tmp_path)
    assert shardpoint.checkpoints(tmp_path) == []
