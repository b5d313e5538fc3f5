"""A restore never gives a layer another's weights, and never leaves something computing with stale values."""

import gc

import keras
import numpy as np
import pytest

import shardpoint
from shardpoint.errors import MismatchError
from tests.support.alone import train
from tests.support.tensorflow import bits, saved, tf

Dense = keras.layers.Dense


def sequential(names):
    return keras.Sequential([keras.Input((3,)), *(Dense(3, name=name) for name in names)])


def branches(names):
    x = keras.Input((3,))
    return keras.Model(x, [Dense(3, name=name)(x) for name in names])


def blocks(names):
    return keras.Sequential([keras.Input((3,)), *(keras.Sequential([Dense(3)], name=name) for name in names)])


class Listed(keras.Model):
    def __init__(self, names):
        super().__init__()
        self.stack = [Dense(3, name=name) for name in names]
        self(np.ones((1, 3)))

    def call(self, x):
        return sum(layer(x) for layer in self.stack)


@pytest.mark.parametrize("make", [sequential, branches, blocks, Listed])
@pytest.mark.parametrize(("before", "after"), [("ab", "ba"), (["a", None], [None, "a"]), ("ab", "b"), ("ab", "bc")])
def test_named_layers_in_another_order_are_refused(tmp_path, make, before, after):
    prefix, model = saved(tmp_path, {"model": make(before)}), make(after)
    untouched = bits(model.weights)
    with pytest.raises(MismatchError, match="would get the weights of"):
        shardpoint.restore({"model": model}, prefix)
    assert bits(model.weights) == untouched


def test_a_swap_is_also_refused_in_a_model_that_builds_later(tmp_path):
    model = keras.Sequential([Dense(3, name="b"), Dense(3, name="a")])
    with pytest.raises(MismatchError, match="would get the weights of"):
        shardpoint.restore({"model": model}, saved(tmp_path, {"model": sequential("ab")}))
        model(np.ones((1, 3)))


@pytest.mark.parametrize("make", [sequential, branches, blocks, Listed])
@pytest.mark.parametrize(
    ("before", "after"), [("ab", "ac"), ([None] * 2, [None] * 2), ([None] * 2, "ab"), ("ab", "ab")]
)
def test_a_renamed_layer_and_automatic_names_restore(tmp_path, make, before, after):
    stored, model = make(before), make(after)
    shardpoint.restore({"model": model}, saved(tmp_path, {"model": stored})).assert_consumed()
    assert bits(model.weights) == bits(stored.weights)


def test_weights_that_are_now_tied_are_refused_unless_one_is_chosen(tmp_path):
    prefix, tied = saved(tmp_path, {"a": tf.Variable(1.0), "b": tf.Variable(2.0)}), tf.Variable(0.0)
    with pytest.raises(MismatchError, match="is one variable, where the checkpoint has two"):
        shardpoint.restore({"a": tied, "b": tied}, prefix)
    shardpoint.restore({"a": tied, "b": tied}, prefix, include=["b"])
    assert tied.numpy() == 2


def adapted(layer, data):
    layer.adapt(np.array(data))
    return layer


@pytest.mark.parametrize("earlier", [None, ["c c c a"]])
def test_a_dataset_made_before_the_restore_uses_the_stored_vocabulary(tmp_path, caplog, earlier):
    stored, layer = adapted(keras.layers.TextVectorization(), ["a a a b b c"]), keras.layers.TextVectorization()
    dataset = tf.data.Dataset.from_tensors(["a b c"]).map(adapted(layer, earlier) if earlier else layer)
    shardpoint.restore({"layer": layer}, saved(tmp_path, {"layer": stored}))
    assert next(iter(dataset)).numpy().tolist() == layer(["a b c"]).numpy().tolist() == [[2, 3, 4]]
    assert ("must be converted again" in caplog.text) == bool(earlier)


@pytest.mark.parametrize("kind", [keras.layers.TextVectorization, keras.layers.StringLookup])
def test_a_resume_is_refused_if_data_was_converted_with_another_vocabulary(tmp_path, kind):
    def function(run):
        layer = adapted(kind(), words)
        ids = layer(["a", "b"])
        run.track(layer=layer)
        list(run.batches(ids, 2))

    words = ["a", "a", "b"]
    train(function, tmp_path, 1)
    train(function, tmp_path, 2)
    words += ["b", "b"]
    with pytest.raises(MismatchError, match="has converted data with it"):
        train(function, tmp_path, 3)


BAKED = {
    "normalization": (keras.layers.Normalization, [[1.0], [3.0]], [[10.0], [50.0]]),
    "discretization": (lambda: keras.layers.Discretization(num_bins=2), [[1.0], [3.0]], [[-9.0], [-5.0]]),
    "multi-hot": (lambda: keras.layers.StringLookup(output_mode="multi_hot"), ["a", "b"], ["b"]),
}


@pytest.mark.parametrize("name", BAKED)
def test_what_a_traced_function_has_as_constants_is_restored_before_the_trace_or_refused(tmp_path, name):
    make, data, other = BAKED[name]
    stored = adapted(make(), data)
    prefix, layer, same = saved(tmp_path, {"layer": stored}), adapted(make(), other), adapted(make(), data)
    datasets = [tf.data.Dataset.from_tensors(data).map(one) for one in (same, layer)]
    shardpoint.restore({"layer": same}, prefix)
    with pytest.raises(MismatchError, match="would go on with its present values"):
        shardpoint.restore({"layer": layer}, prefix)
    datasets.clear()
    shardpoint.restore({"layer": layer}, prefix).assert_consumed()
    np.testing.assert_array_equal(layer(np.array(data)), stored(np.array(data)))


def test_a_function_that_a_standby_traced_before_it_froze_its_objects_is_found(tmp_path):
    make, data, other = BAKED["normalization"]
    prefix, layer = saved(tmp_path, {"layer": adapted(make(), data)}), adapted(make(), other)
    dataset = tf.data.Dataset.from_tensors(data).map(layer)
    gc.freeze()
    try:
        with pytest.raises(MismatchError, match="would go on with its present values"):
            shardpoint.restore({"layer": layer}, prefix)
    finally:
        gc.unfreeze()
    assert len(dataset) == 1


def test_a_model_that_has_predicted_computes_with_the_stored_statistics(tmp_path):
    stored, model = (
        keras.Sequential([keras.Input((1,)), adapted(keras.layers.Normalization(), data)])
        for data in BAKED["normalization"][1:]
    )
    model.predict(np.ones((1, 1)), verbose=0)
    shardpoint.restore({"model": model}, saved(tmp_path, {"model": stored}))
    assert model.predict(np.ones((1, 1)), verbose=0) == -1


def test_a_given_vocabulary_may_grow_at_its_end_and_not_change_its_order(tmp_path):
    def lookup(tokens):
        return {"lookup": keras.layers.StringLookup(vocabulary=list(tokens))}

    prefix = saved(tmp_path, lookup("abc"))
    with pytest.raises(MismatchError, match="has them in another order"):
        shardpoint.restore(lookup("acb"), prefix)
    shardpoint.restore(grown := lookup("abcd"), prefix).assert_consumed()
    assert grown["lookup"](["d"]).numpy().tolist() == [4]
