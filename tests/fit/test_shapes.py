"""After a resume, each batch runs on the graph that it would have had."""

import keras
import numpy as np
import pytest

from tests.support.alone import train
from tests.support.tensorflow import bits, tf

X = np.random.default_rng(0).normal(size=(16, 5, 2)).astype(np.float32)
Y = X[:, 0, :1]
VARYING = [(4, 3), (4, 5), (4, 2), (4, 4), (2, 5), (2, 3), (4, 4), (4, 2)]  # the rows and the length of each batch


def telling(x):
    """A graph with an open length rounds differently now and then. This always tells the graphs apart."""
    return tf.reduce_mean(x, 1) * (1 + (x.shape[0] is None) + 2 * (x.shape[1] is None))


def compiled(run, pool=telling):
    with run.strategy.scope():
        layers = [keras.Input((None, 2)), keras.layers.Lambda(pool, output_shape=(2,)), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def batches(shapes):
    cut = tf.data.Dataset.from_tensor_slices(shapes)
    return cut.map(lambda shape: (tf.constant(X)[: shape[0], : shape[1]], tf.constant(Y)[: shape[0]]))


def shuffled():
    return batches(VARYING[:5]).shuffle(5, seed=1)


DATA = {
    "a short batch": lambda: {"x": X, "y": Y, "batch_size": 6},
    "a short share": lambda: {"x": lambda context: batches([(4, 5)] * 4 + [(2, 5)] * 2)},
    "lengths": lambda: {"x": batches(VARYING)},
    "lengths of shares": lambda: {"x": lambda context: batches(VARYING)},
    "validation": lambda: {"x": X, "y": Y, "batch_size": 16, "validation_data": shuffled()},
    "one batch of validation": lambda: {
        "x": batches(VARYING[:2]),
        "validation_data": batches(VARYING[:4]).shuffle(4, seed=2),
        "validation_steps": 1,
    },
}


@pytest.mark.parametrize(
    ("data", "replicas", "stop"),
    [
        ("a short batch", 1, 2),
        ("a short batch", 2, 2),
        ("a short share", 2, 2),
        ("lengths", 1, 4),
        ("lengths", 2, 4),
        ("lengths of shares", 1, 4),
        ("validation", 1, 1),
        ("one batch of validation", 1, 2),
    ],
)
def test_weights_and_history_are_those_of_an_undisturbed_run(tmp_path, data, replicas, stop):
    def function(run):
        model = compiled(run)
        history = run.fit(model, epochs=2, verbose=0, **DATA[data]()).history
        endings.append((bits(model.weights), history))

    endings = []
    for url, steps in (("whole", None), ("resumed", stop), ("resumed", None)):
        train(function, tmp_path / url, steps, replicas=replicas)
    assert endings[-1] == endings[0]


@pytest.mark.parametrize("trained_on", [3, 5])
def test_a_resume_on_longer_examples_still_knows_their_length(tmp_path, trained_on):
    def pool(x):
        lengths.append(x.shape[1])
        return tf.reduce_mean(x, 1)

    for epochs, length, validated_on in ((1, 3, 3), (2, trained_on, 5)):
        lengths, data = [], {"x": X[:, :length], "y": Y, "validation_data": (X[:, :validated_on], Y), "epochs": epochs}
        train(lambda run, data=data: run.fit(compiled(run, pool), batch_size=6, verbose=0, **data), tmp_path)
        assert set(lengths) == {length, validated_on}


@pytest.mark.parametrize(("replicas", "is_own"), [(1, False), (2, False), (1, True)])
def test_sparse_batches_with_as_many_values_keep_their_own_widths(tmp_path, replicas, is_own):
    class Widths(keras.Sequential):
        def train_step(self, data):
            return {"width": tf.cast(data.shape[1] or data.dense_shape[1], tf.float32)}

    def function(run):
        with run.strategy.scope():
            model = Widths([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd")
        noting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: widths.append(logs["width"]))
        run.fit(model, (lambda context: data) if is_own else data, callbacks=[noting], verbose=0)

    widths = []
    data = tf.data.Dataset.range(3, 6).map(lambda width: tf.SparseTensor([[0, 0], [1, 2]], [1.0, 2.0], [2, width]))
    train(function, tmp_path, replicas=replicas)
    assert widths == [3, 4, 5]
