"""With a pipeline on each worker, the step runs on each replica's share, and the shares add up to one batch."""

import keras
import numpy as np
import pytest

from tests.programs.script_parts import TOKENS, WEIGHTS, X, Y
from tests.support.alone import train
from tests.support.tensorflow import tf

SIZES = [5, 3, 2, 6]  # of the shares that two replicas take in two steps
ONES = {"kernel_initializer": "ones"}


def dense(loss):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_regularizer="l2", **ONES)])
    return model, loss, (X, Y, WEIGHTS)


def masked():
    table = keras.layers.Embedding(9, 2, mask_zero=True, embeddings_initializer="ones")
    return (
        keras.Sequential([keras.Input((5,)), table, keras.layers.Dense(1, **ONES)]),
        "mse",
        (TOKENS, TOKENS[..., None] % 2 * 1.0),
    )


MODELS = {
    "a mean": lambda: dense("mse"),
    "a sum": lambda: dense(keras.losses.MeanSquaredError("sum")),
    "a mask": masked,
}


def pipeline(parts, sizes):
    ends = np.cumsum(sizes)
    batches = [tuple(part[end - size : end] for part in parts) for size, end in zip(sizes, ends, strict=True)]
    specs = tuple(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in parts)
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)


@pytest.mark.parametrize("name", MODELS)
def test_uneven_shares_train_as_their_batch_does(tmp_path, name):
    def make():
        model, loss, parts = MODELS[name]()
        model.compile(keras.optimizers.SGD(0.01, clipnorm=2.0), loss, weighted_metrics=["mae"])
        return model, parts

    def function(run):
        with run.strategy.scope():
            model, parts = make()
        history = run.fit(model, lambda context: pipeline(parts, SIZES), verbose=0).history
        for found, wanted in zip(model.get_weights(), plain.get_weights(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)
        assert history == {key: pytest.approx(values, rel=1e-5) for key, values in expected.items()}

    plain, parts = make()
    expected = plain.fit(pipeline(parts, [8, 8]), verbose=0).history
    train(function, tmp_path, replicas=2)
