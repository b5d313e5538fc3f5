"""Each kind of resource, against stock TensorFlow in both directions."""

import numpy as np
import pytest
import tf_keras
from tensorflow.python.distribute import ps_values, sharded_variable
from tensorflow.python.saved_model import registration
from tensorflow.python.training.saving import saveable_object
from tf_keras.src.mixed_precision.autocast_variable import create_autocast_variable

import shardpoint
from shardpoint.errors import DivergedError, UsageError
from shardpoint.objects.tensors import device_fingerprint
from shardpoint.objects.walk import walk
from tests.support.tensorflow import bits, mirrored, saved, tf

Trackable = tf.__internal__.tracking.Trackable


class Wrapper(tf.__internal__.tracking.DelegatingTrackableMixin, Trackable):
    pass


class Pair(Trackable):
    def __init__(self, value):
        self.value = value

    def _serialize_to_tensors(self):
        return {"once": tf.constant(self.value), "twice": tf.constant(2 * self.value)}

    def _restore_from_tensors(self, tensors):
        self.value = float(tensors["twice"] - tensors["once"])


class Halves(Trackable):
    """With the older hook, and in slices."""

    def __init__(self, value):
        self.value = value

    def _gather_saveables_for_checkpoint(self):
        owner = self

        class Saveable(saveable_object.SaveableObject):
            def __init__(self, name):
                specs = [saveable_object.SaveSpec(tf.constant([owner.value / 2]), f"2 {n},1", name) for n in (0, 1)]
                super().__init__(owner, specs, name)

            def restore(self, tensors, restored_shapes):
                owner.value = float(sum(tensors)[0])

        return {"halves": Saveable}


def table(value):
    made = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, -1.0)
    made.insert(["a", f"only {value}"], [value, 0.0])
    return made


def dense_table(value):
    made = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, -1.0, -1, -2)
    made.insert(tf.constant([7], tf.int64), [value])
    return made


def iterator(value):
    made = iter(tf.data.Dataset.range(50).shuffle(40, seed=1))
    for _ in range(int(value)):
        next(made)
    return made


def on_read(aggregation):
    def make(value):
        variable = tf.Variable(
            0.0, trainable=False, synchronization=tf.VariableSynchronization.ON_READ, aggregation=aggregation
        )
        variable.assign(value)
        return variable

    return make


def shards(value):
    sizes = (2, 3) if value == 6 else (1, 3, 1)
    return sharded_variable.ShardedVariable([tf.Variable(part) for part in tf.split(tf.range(5.0) * value, sizes)])


def number(variable):
    return float(variable.numpy())


KINDS = {
    "mirrored": (tf.Variable, number),
    "summed": (on_read(tf.VariableAggregation.SUM), number),
    "averaged": (on_read(tf.VariableAggregation.MEAN), number),
    "aggregating": (
        lambda v: ps_values.AggregatingVariable(None, tf.Variable(v), tf.VariableAggregation.SUM),
        lambda v: number(v._v),
    ),
    "sharded": (shards, lambda v: tf.concat(v.variables, 0).numpy().tolist()),
    "generator": (lambda v: tf.random.Generator.from_seed(int(v)), lambda g: g.state.numpy().tolist()),
    "mixed precision": (lambda v: create_autocast_variable(tf.Variable(v)), number),
    "table": (table, lambda t: sorted(zip(*(part.numpy().tolist() for part in t.export()), strict=True))),
    "dense table": (dense_table, lambda t: float(t.lookup(tf.constant([7], tf.int64))[0])),
    "iterator": (iterator, lambda made: [int(item) for item in made]),
    "state": (lambda v: shardpoint.State(best=v, seen=[v, None]), dict),
    "own type": (Pair, lambda pair: pair.value),
    "older own type": (Halves, lambda halves: halves.value),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_restores_as_stock_tensorflow_does_on_any_replica_count(tmp_path, kind):
    make, read = KINDS[kind]

    def root(replicas, value):
        # An aggregating variable wraps a plain one, as under a parameter server.
        with (tf.distribute.get_strategy() if kind == "aggregating" else mirrored(replicas)).scope():
            return tf.train.Checkpoint(x=make(value))

    expected, original = read(root(2, 6.0).x), root(2, 6.0)
    theirs, ours = original.save(tmp_path / "theirs/x"), saved(tmp_path / "ours", original)
    for replicas in (1, 2, 3):
        for restore in (
            lambda r: r.restore(ours),
            lambda r: shardpoint.restore(r, theirs),
            lambda r: shardpoint.restore(r, ours),
        ):
            target = root(replicas, 1.0)
            restore(target).assert_consumed()
            assert read(target.x) == expected


@pytest.mark.parametrize("wrap", [Wrapper, create_autocast_variable])
def test_a_checkpoint_is_the_same_with_or_without_a_wrapper(tmp_path, wrap):
    with mirrored(2).scope():
        first, second, third = (tf.Variable(value) for value in (5.0, 0.0, 0.0))
    shardpoint.restore({"v": second}, saved(tmp_path / "a", {"v": wrap(first)})).assert_consumed()
    shardpoint.restore({"v": wrap(third)}, saved(tmp_path / "b", {"v": second})).assert_consumed()
    assert bits([third]) == bits([first])


def test_each_replica_gets_its_own_and_another_layout_the_mean_and_the_sum(tmp_path):
    def variables(replicas):
        with mirrored(replicas).scope():
            summed = {"synchronization": tf.VariableSynchronization.ON_READ, "aggregation": tf.VariableAggregation.SUM}
            return {"mean": tf.Variable(0.0, trainable=False), "total": tf.Variable(0, trainable=False, **summed)}

    def values(root):
        return [[copy.numpy() for copy in variable._values] for variable in root.values()]

    before = variables(3)
    for name, numbers in {"mean": [1.0, 2.0, 6.0], "total": [3, 4, 4]}.items():
        for copy, number in zip(before[name]._values, numbers, strict=True):
            copy.assign(number)
    saved(tmp_path, before)
    for replicas, expected in {3: [[1, 2, 6], [3, 4, 4]], 2: [[3, 3], [11, 0]]}.items():
        after = variables(replicas)
        shardpoint.restore(after, tmp_path)
        assert values(after) == expected


def test_replicas_that_differ_fail_the_save(tmp_path):
    with mirrored(3).scope():
        weight = tf.Variable([1.0, 2.0])
    weight._values[2].assign([2.0, 1.0])
    with pytest.raises(DivergedError, match=r"weight differ: .*device 1 \| worker 0 device 2"):
        saved(tmp_path, {"weight": weight})
    assert shardpoint.checkpoints(tmp_path) == []


@pytest.mark.parametrize(("check", "warnings"), [("warn", 1), ("off", 0)])
def test_a_checkpointer_can_be_told_to_save_replicas_that_differ(tmp_path, caplog, check, warnings):
    with mirrored(3).scope():
        weight = tf.Variable([1.0, 2.0])
    weight._values[2].assign([2.0, 1.0])
    with shardpoint.Checkpointer(tmp_path, replica_check=check) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"weight": weight})
    assert shardpoint.open_checkpoint(tmp_path)["weight/.ATTRIBUTES/VARIABLE_VALUE"][...].tolist() == [1, 2]
    assert caplog.text.count("replicas of weight differ") == warnings


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float64, tf.int8])
def test_the_fingerprint_for_accelerators_tells_order_and_sign(dtype):
    prints = [device_fingerprint(tf.cast(values, dtype)) for values in ([1, 2], [2, 1], [-1, -2], [1, 3], [1, 2])]
    assert len(set(prints)) == 4
    assert prints[0] == prints[-1]


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_what_layers_have_adapted_to(tmp_path, library):
    layers = tf_keras.layers if library == "tf_keras" else tf.keras.layers

    def made():
        return {
            "words": layers.StringLookup(),
            "ids": layers.IntegerLookup(),
            "text": layers.TextVectorization(output_mode="tf_idf"),
            "scale": layers.Normalization(),
        }

    data = {"words": ["é", "b", "b"], "ids": [7, 9, 9], "text": ["a b", "b c"], "scale": np.float32([[1, 2], [3, 8]])}
    before, after = made(), made()
    for name, layer in before.items():
        layer.adapt(data[name])
    shardpoint.restore(after, saved(tmp_path, before))
    for name, layer in after.items():
        np.testing.assert_array_equal(layer(tf.constant(data[name])), before[name](tf.constant(data[name])))


def test_what_cannot_be_saved_is_refused_by_name(tmp_path):
    @registration.register_serializable("tests")
    class OwnFiles(Trackable):
        pass

    registration.register_checkpoint_saver("tests", "OwnFiles", lambda x: isinstance(x, OwnFiles), print, print)
    random_stream = iter(tf.data.Dataset.range(9).map(lambda _: tf.random.uniform(())))
    for thing, cause in [
        (3, r"shardpoint\.State"),
        ([np.ones(2)], "x/0 is a plain"),
        (random_stream, "x cannot be saved"),
        (OwnFiles(), "x has a registered"),
    ]:
        with pytest.raises(UsageError, match=cause):
            saved(tmp_path, {"x": thing})
        with pytest.raises(UsageError, match=cause):
            shardpoint.Checkpointer(tmp_path).restore({"x": thing})


@pytest.mark.parametrize("value", [(1, 2), {1: 2}, [object()], np.ones(2)])
def test_state_refuses_what_json_would_change(value):
    with pytest.raises(UsageError, match=r"State\['x'\]"):
        shardpoint.State(x=value)


def test_the_cache_of_a_tokenizer_may_come_from_another_worker():
    from keras_hub.src.tokenizers.byte_pair_tokenizer import BytePairTokenizerCache

    live = walk(
        {"cache": BytePairTokenizerCache(), "table": tf.lookup.experimental.MutableHashTable("string", "int64", 0)}
    )
    assert {live.paths[node]: one.is_portable for node, one in live.resources.items()} == {
        "cache/id2value": True,
        "table": False,
    }


def test_generators_that_differ_between_replicas_come_back_as_they_were_and_a_new_replica_gets_its_own(tmp_path):
    def states(replicas):
        strategy = mirrored(replicas)
        with strategy.scope():
            generator = tf.random.Generator.from_seed(1)
        return generator, strategy.experimental_local_results(generator.state)

    generator, before = states(2)
    before[1].assign([5, 0, 7])
    saved(tmp_path, {"noise": generator})
    generator, after = states(2)
    shardpoint.restore({"noise": generator}, tmp_path)
    assert [one.numpy().tolist() for one in after] == [[1, 0, 0], [5, 0, 7]]
    generator, after = states(3)
    shardpoint.restore({"noise": generator}, tmp_path)
    assert len({one.numpy().tobytes() for one in after}) == 3
