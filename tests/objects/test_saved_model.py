import uuid

import keras
import numpy as np
import pytest
from tf_keras.src.mixed_precision.autocast_variable import create_autocast_variable

import shardpoint
from shardpoint.errors import RemovedError, StorageError, UsageError
from shardpoint.stores.local import LocalBackend
from tests.support.tensorflow import mirrored, saved, tf

X = tf.constant(np.random.default_rng(0).normal(size=(3, 4)), tf.float32)


def model():
    with mirrored(2).scope():
        layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
        made = keras.Sequential([keras.Input((4,)), *layers])
        made.compile("adam", "mse")
    return made


def test_a_distributed_keras_model_three_times_over(place):
    url, options = place
    current = original = model()
    for turn in range(3):
        shardpoint.export_saved_model(
            current, f"{url}/{turn}", getattr(current, "signatures", None), storage_options=options
        )
        current = shardpoint.load_saved_model(f"{url}/{turn}", storage_options=options)
        assert len(shardpoint.open_checkpoint(f"{url}/{turn}", storage_options=options)) == len(original.variables) + 1
    np.testing.assert_allclose(current(X), original(X), atol=1e-6)
    np.testing.assert_allclose(*current.signatures["serving_default"](X).values(), original(X), atol=1e-6)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(current(X, training=True) ** 2)
    assert all(gradient is not None for gradient in tape.gradient(loss, list(current.trainable_variables)))


def test_a_server_that_loads_the_graph_alone_gets_the_weights(tmp_path):
    original = model()
    expected, inputs = original(X).numpy(), X.numpy()
    shardpoint.export_saved_model(original, tmp_path)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path)).signature_def["serving_default"]
        (given,), (wanted,) = signature.inputs.values(), signature.outputs.values()
        np.testing.assert_allclose(session.run(wanted.name, {given.name: inputs}), expected, atol=1e-6)
        assert sum(op.type == "VarHandleOp" for op in graph.get_operations()) == len(original.variables)


class Doubled(tf.saved_model.experimental.TrackableResource):
    """A resource of the user's own."""

    def _create_resource(self):
        return tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.float32, shared_name=str(uuid.uuid4()))

    def _value(self):
        return tf.raw_ops.LookupTableFindV2(
            table_handle=self.resource_handle, keys=tf.zeros([1], tf.int64), default_value=0.0
        )[0]

    @tf.function(input_signature=[])
    def read(self):
        return self._value()

    def _serialize_to_tensors(self):
        return {"twice": 2 * self._value()}

    def _restore_from_tensors(self, tensors):
        return tf.raw_ops.LookupTableInsertV2(
            table_handle=self.resource_handle,
            keys=tf.zeros([1], tf.int64),
            values=tf.reshape(tensors["twice"] / 2, [1]),
        )


def test_all_that_a_module_may_hold(tmp_path, bucket):
    (tmp_path / "words.txt").write_text("a\nb\n")
    root, constant = tf.Module(), tf.constant([10.0])
    with mirrored(2).scope():
        root.scale = create_autocast_variable(tf.Variable(2.0, name="scale"))
        root.frozen = tf.Variable(1.0, trainable=False)
    root.own = Doubled()
    root.own._restore_from_tensors({"twice": tf.constant(6.0)})
    root.read_own = root.own.read
    root.words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    specs = [{"rows": tf.RaggedTensorSpec([None, None]), "word": tf.TensorSpec([], tf.string)}]
    root.f = tf.function(
        lambda x: (tf.reduce_sum(x["rows"], 1) * root.scale + constant, root.words[x["word"]]), input_signature=specs
    )
    for turn in range(3):
        shardpoint.export_saved_model(root, f"{bucket.url}/{turn}", storage_options=bucket.options)
        (tmp_path / "words.txt").unlink(missing_ok=True)
        root = shardpoint.load_saved_model(f"{bucket.url}/{turn}", storage_options=bucket.options)
    sums, word = root.f({"rows": tf.ragged.constant([[1.0, 2.0], []]), "word": tf.constant("b")})
    assert (sums.numpy().tolist(), int(word), float(root.read_own())) == ([16, 10], 1, 3)
    assert (root.scale.trainable, root.frozen.trainable, root.scale.name) == (True, False, "scale:0")
    saved(tmp_path / "run", root)
    root.scale.assign(0.0)
    shardpoint.restore(root, tmp_path / "run").assert_consumed()
    assert float(root.scale) == 2


def small(value):
    root = tf.Module()
    root.v = tf.Variable(value)
    return root


def test_a_reader_never_sees_half_an_export(tmp_path, monkeypatch):
    shardpoint.export_saved_model(small(1.0), tmp_path)
    write, names = LocalBackend.write, LocalBackend.names

    def fail(backend, path, data):
        if path.endswith(".index"):
            raise PermissionError
        write(backend, path, data)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(LocalBackend, "write", fail)
        shardpoint.export_saved_model(small(2.0), tmp_path)
    with pytest.raises(UsageError, match="has not finished"):
        shardpoint.load_saved_model(tmp_path)
    shardpoint.export_saved_model(small(3.0), tmp_path)

    def replace_meanwhile(backend, folder):
        if folder == "assets":
            shardpoint.export_saved_model(small(4.0), tmp_path)
        return names(backend, folder)

    with monkeypatch.context() as patch, pytest.raises(RemovedError):
        patch.setattr(LocalBackend, "names", replace_meanwhile)
        shardpoint.load_saved_model(tmp_path)
    assert float(shardpoint.load_saved_model(tmp_path).v) == 4
