import errno
import itertools
import json
import signal
import subprocess
import sys
import uuid

import keras
import numpy as np
import pytest
from tf_keras.src.mixed_precision.autocast_variable import create_autocast_variable

import shardpoint
from shardpoint.errors import RemovedError, StorageError, UsageError
from shardpoint.stores.local import LocalBackend
from shardpoint.stores.store import open_store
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


KILLED_EXPORTS = """
import itertools, json, os, signal, sys
from shardpoint.runs import exports
from shardpoint.stores.store import Store, open_store

def deadly(call):
    return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == last else call(*args)

folder, url, options, last = json.loads(sys.argv[1])
calls = itertools.count()
Store.write, Store.delete, exports.swap = map(deadly, (Store.write, Store.delete, exports.swap))
exports.publish(folder, open_store(url, options))
"""


@pytest.mark.parametrize(
    ("place", "is_shared"), [("disk", False), ("disk", True), ("bucket", False)], indirect=["place"]
)
def test_an_export_that_is_killed_at_any_point_leaves_one_that_loads(place, tmp_path_factory, is_shared):
    """Each try goes on from what the last one left. The models differ in shape, so that no mixture would load."""
    (url, options), sources = place, tmp_path_factory.mktemp("sources")
    store = open_store(url, options)
    shardpoint.export_saved_model(small([0.0]), url, storage_options=options)
    if is_shared:
        store.write("assets.extra/warmup", b"mine")
    size = 1
    for last in itertools.count(0, 3 if store.backend.remote else 1):
        tf.saved_model.save(small([0.0] * (last + 2)), sources / str(last))
        arguments = json.dumps([str(sources / str(last)), url, options, last])
        code = subprocess.run([sys.executable, "-c", KILLED_EXPORTS, arguments]).returncode
        before, size = size, shardpoint.load_saved_model(url, storage_options=options).v.shape[0]
        assert size in (before, last + 2)
        if not store.backend.remote and not is_shared:
            assert tf.saved_model.load(url).v.shape[0] == size
        if code != -signal.SIGKILL:
            break
    assert (code, size) == (0, last + 2) and last > 5
    assert [name for name in store.names() if name.startswith(".")] == []
    assert store.exists("assets.extra/warmup") == is_shared


def test_a_full_disk_leaves_the_old_export_and_nothing_else(tmp_path, monkeypatch):
    shardpoint.export_saved_model(small(1.0), tmp_path)
    before, write = sorted(tmp_path.rglob("*")), LocalBackend.write

    def full(backend, path, data):
        if ".data-" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(backend, path, data)

    monkeypatch.setattr(LocalBackend, "write", full)
    with pytest.raises(StorageError, match="No space left"):
        shardpoint.export_saved_model(small(2.0), tmp_path)
    assert float(tf.saved_model.load(tmp_path).v) == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "name", ["notes.txt", "assets/labels.txt", "variables/README", "assets/more/labels.txt", ".export-1.log"]
)
def test_exporting_again_leaves_the_users_files_and_no_drafts_of_a_killed_export(tmp_path, name):
    shardpoint.export_saved_model(small(1.0), tmp_path)
    open_store(str(tmp_path)).write(name, b"mine")
    shardpoint.export_saved_model(small(1.5), tmp_path)
    for draft in (".fingerprint.pb.0123abcd.tmp", "variables/.variables.data-00001-of-00002.0123abcd.tmp"):
        (tmp_path / draft).touch()
    shardpoint.export_saved_model(small(2.0), tmp_path)
    assert (float(tf.saved_model.load(tmp_path).v), (tmp_path / name).read_bytes()) == (2, b"mine")
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("kind", ["list", "dict", "sequential", "subclass", "unnamed"])
def test_the_default_signature_has_the_names_of_the_inputs(tmp_path, kind):
    class Ratio(keras.Model):
        def call(self, inputs):
            return inputs["price"] / inputs["age"]

    values = {"price": tf.constant([[6.0]]), "age": tf.constant([[2.0]])}
    price, age = (keras.Input((1,), name=name) for name in values)
    if kind == "subclass":
        (model := Ratio())(values)
    elif kind in ("list", "dict"):
        model = keras.Model([price, age] if kind == "list" else {"price": price, "age": age}, price / age)
    else:
        model = keras.Sequential([price if kind == "sequential" else keras.Input((1,)), keras.layers.Rescaling(0.5)])
        values = {"price" if kind == "sequential" else "inputs": values["price"]}
    shardpoint.export_saved_model(model, tmp_path)
    served = tf.saved_model.load(tmp_path).signatures["serving_default"](**values)
    assert {name: one.numpy().tolist() for name, one in served.items()} == {"output_0": [[3.0]]}
