"""A model with `preprocess_samples`, as keras-hub's have."""

import keras
import numpy as np
import pytest

from tests.support.alone import train
from tests.support.tensorflow import bits, tf

X = np.random.default_rng(0).normal(3, 2, size=(14, 4)).astype(np.float32)
DATA = {
    "arrays": lambda: {"x": X, "y": X[:, :1], "batch_size": 4, "shuffle": False},
    "pipeline": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, X[:, :1])).batch(4)},
}


def fitted(url, make, *stops, data="arrays", replicas=1):
    """`make` gives what changes the inputs. This gives the weights, each step's loss, and the number of traces."""

    class Task(keras.Model):
        def preprocess_samples(self, x, y=None, sample_weight=None):
            traces.append(1)
            return self.change(x), y

    def function(run):
        keras.utils.set_random_seed(0)
        with run.strategy.scope():
            models.append(model := Task(x := keras.Input((4,)), keras.layers.Dense(1)(x)))
            model.compile(keras.optimizers.SGD(0.01), "mse")
            model.change = make(run)
        run.fit(model, epochs=2, verbose=0, **DATA[data]())

    models, traces = [], []
    losses = [float(np.mean(log["loss"])) for stop in stops for log in train(function, url, stop, replicas)]
    return bits(models[-1].weights), losses, len(traces)


def test_it_is_traced_once(tmp_path):
    assert fitted(tmp_path, lambda run: tf.tanh, 8)[2] == 1


def layer(run):
    dropout = keras.layers.Dropout(0.5)
    return lambda x: dropout(x, training=True)


@pytest.mark.parametrize(
    ("make", "data", "replicas"),
    [(lambda run: lambda x: x * tf.random.uniform(tf.shape(x)), "pipeline", 2), (layer, "arrays", 2)],
)
def test_its_draws_are_the_same_after_a_resume(tmp_path, make, data, replicas):
    whole, resumed = (fitted(tmp_path / str(s), make, *s, data=data, replicas=replicas) for s in ((8,), (2, 5, 8)))
    assert whole[:2] == resumed[:2]


@pytest.mark.parametrize("data", DATA)
def test_its_draws_differ_by_batch_replica_and_epoch(tmp_path, data):
    def change(x):
        return x + 0 * tf.numpy_function(lambda one: (seen.add(float(one)), one)[1], [tf.random.uniform(())], "float32")

    seen = set()
    fitted(tmp_path, lambda run: lambda x: tf.ensure_shape(change(x), x.shape), 8, data=data, replicas=2)
    assert len(seen) == 16


def test_it_uses_the_statistics_that_a_resume_restores(tmp_path):
    def adapted(run):
        scaling = keras.layers.Normalization()
        scaling.build((None, 4)) if run.resumed else scaling.adapt(X)
        return scaling

    assert fitted(tmp_path / "a", adapted, 8)[:2] == fitted(tmp_path / "b", adapted, 3, 8)[:2]


def test_a_masked_language_model_of_keras_hub_resumes_exactly(tmp_path):
    import keras_hub

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    texts = tf.constant([" ".join(np.random.default_rng(n).choice(words[5:], 3 + n)) for n in range(6)])

    def function(run):
        keras.utils.set_random_seed(0)
        masking = keras_hub.models.BertMaskedLMPreprocessor(
            keras_hub.models.BertTokenizer(words), 12, mask_selection_rate=0.4, mask_selection_length=4
        )
        with run.strategy.scope():
            model = keras_hub.models.BertMaskedLM(
                keras_hub.models.BertBackbone(len(words), 1, 1, 4, 4, 0.0, 12), masking
            )
            model.compile(keras.optimizers.SGD(0.0), jit_compile=False)
        run.fit(model, tf.data.Dataset.from_tensor_slices(texts).batch(6), epochs=3, verbose=0)

    def losses(name, *stops):
        return [float(np.mean(log["loss"])) for stop in stops for log in train(function, tmp_path / name, stop)]

    whole = losses("whole", 3)
    assert len(set(whole)) == 3 and losses("resumed", 1, 3) == whole
